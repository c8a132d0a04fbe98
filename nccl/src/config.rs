//! The settings of a comm.

use std::collections::BTreeSet;
use std::ffi::{CStr, CString, c_char, c_int};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::CudaContext;
use nccl_host::Options;
use nccl_sys::ncclConfig_t;
use parking_lot::Mutex;

use crate::{Error, Result, environment};

/// NCCL's `MAXCHANNELS`.
const MOST_CHANNELS: u32 = 64;

/// How NCCL trades speed against the GPU's multiprocessors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CtaPolicy {
    /// As many blocks as give the most speed.
    #[doc(alias = "NCCL_CTA_POLICY_DEFAULT")]
    Default,
    /// Fewer blocks where that costs little.
    #[doc(alias = "NCCL_CTA_POLICY_EFFICIENCY")]
    Efficiency,
    /// The copy engines in place of blocks, where NCCL can.
    #[doc(alias = "NCCL_CTA_POLICY_ZERO")]
    Zero,
}

/// The settings of a comm. What is not set keeps NCCL's default, and NCCL's own environment
/// variables override what is.
///
/// ```no_run
/// # use std::time::Duration;
/// let config = nccl::Config::new().name("data").timeout(Duration::from_secs(60)).max_ctas(16);
/// let comm = nccl::Comm::from_env_with(&config)?;
/// # Ok::<(), nccl::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[doc(alias = "ncclConfig_t")]
#[must_use]
pub struct Config {
    pub(crate) context: Option<Arc<CudaContext>>,
    pub(crate) name: Option<String>,
    pub(crate) bootstrap_roots: Option<usize>,
    pub(crate) stays_alive: bool,
    pub(crate) symmetric_kernels: Option<bool>,
    pub(crate) copy_when_alone: Option<bool>,
    timeout: Option<Duration>,
    trace_dir: Option<PathBuf>,
    net_name: Option<String>,
    cta_policy: Option<CtaPolicy>,
    cga_cluster_size: Option<u32>,
    min_ctas: Option<u32>,
    max_ctas: Option<u32>,
    nvls_ctas: Option<u32>,
    channels_per_net_peer: Option<u32>,
    traffic_class: Option<u32>,
    split_share: Option<bool>,
    shrink_share: Option<bool>,
    collnet: Option<bool>,
    nvlink_centric_sched: Option<bool>,
}

macro_rules! setters {
    ($($(#[$doc:meta])* $field:ident: $type:ty;)*) => {$(
        $(#[$doc])*
        pub fn $field(mut self, value: $type) -> Self {
            self.$field = Some(value.into());
            self
        }
    )*};
}

impl Config {
    /// The default settings.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// The GPU to use, as your own cudarc context. By default the rank's place on its host picks one.
        context: Arc<CudaContext>;
        /// The name that errors, traces and NCCL's profiler give the comm.
        #[doc(alias = "commName")]
        name: impl Into<String>;
        /// How long any call may wait for a peer. The default is `NCCL_RS_TIMEOUT`, in seconds, or 600 s.
        timeout: Duration;
        /// Where the flight recorder is written on a failure. The default is `NCCL_RS_TRACE_DIR`, or
        /// `nccl-trace-UID` in the temporary folder, with the user's number.
        trace_dir: impl Into<PathBuf>;
        /// How many ranks serve NCCL's bootstrap. The default is one for every 128.
        #[doc(alias = "ncclCommInitRankScalable")]
        bootstrap_roots: usize;
        /// Whether collectives on windows use NCCL's faster kernels for them. The default is yes from
        /// NCCL 2.30.7 on. Before that nothing can stop such a kernel, so a peer that fails during
        /// one leaves the stream stuck for good, although waits still return the failure.
        symmetric_kernels: bool;
        /// Whether a comm of one rank makes the copy that a collective comes to, in place of NCCL. The
        /// default is yes before NCCL 2.29.7, which leaks memory on each such call. Turn it off to
        /// see the calls in NCCL's log, or to time them.
        copy_when_alone: bool;
        /// The network to use, such as `IB` or `Socket`.
        #[doc(alias = "netName")]
        net_name: impl Into<String>;
        /// How NCCL trades speed against multiprocessors.
        #[doc(alias = "CTAPolicy")]
        cta_policy: CtaPolicy;
        /// The size of the thread block clusters of NCCL's kernels, up to 8.
        #[doc(alias = "cgaClusterSize")]
        cga_cluster_size: u32;
        /// The fewest blocks that a kernel of NCCL's uses.
        #[doc(alias = "minCTAs")]
        min_ctas: u32;
        /// The most blocks that a kernel of NCCL's uses.
        #[doc(alias = "maxCTAs")]
        max_ctas: u32;
        /// The number of blocks for NVLink SHARP kernels.
        #[doc(alias = "nvlsCTAs")]
        nvls_ctas: u32;
        /// The number of channels for sends and receives to each peer on the network.
        #[doc(alias = "nChannelsPerNetPeer")]
        channels_per_net_peer: u32;
        /// The network's traffic class.
        #[doc(alias = "trafficClass")]
        traffic_class: u32;
        /// Lets split children share this comm's connections. They then take turns on the host, and
        /// aborting or revoking one aborts all. Ranks must call them in the same order, which is not
        /// checked. Registering a buffer with them gains nothing.
        #[doc(alias = "splitShare")]
        split_share: bool;
        /// Like [`split_share`](Self::split_share), for the result of shrinking a healthy comm.
        #[doc(alias = "shrinkShare")]
        shrink_share: bool;
        /// Whether to use in-network reduction (SHARP). With it, registering a buffer gains nothing.
        #[doc(alias = "collnetEnable")]
        collnet: bool;
        /// Whether NCCL's kernels ask for NVLink-centric scheduling.
        #[doc(alias = "nvlinkCentricSched")]
        nvlink_centric_sched: bool;
    }

    /// Whether the process ends, with the message, when the comm fails with work outstanding and no
    /// call returns that failure within the timeout. On by default; when off, the work stays stuck
    /// until a call does return it, or the comm is dropped.
    pub fn exit_on_uncollected_failure(mut self, exit: bool) -> Self {
        self.stays_alive = !exit;
        self
    }

    /// Checks every setting, since NCCL corrupts a parent comm when it rejects a child's.
    pub(crate) fn resolve(&self, call: &'static str, default_name: &str) -> Result<Settings> {
        let number = |name: &str, value: Option<u32>, least: u32, most: u32| match value {
            Some(value) if !(least..=most).contains(&value) => Err(Error::invalid(
                call,
                format!("`{name}` must be from {least} to {most}, but is {value}"),
            )),
            value => Ok(value.map_or(c_int::MIN, |value| value as c_int)),
        };
        let switch = |value: Option<bool>| value.map_or(c_int::MIN, c_int::from);
        // NCCL rejects a minimum that comes without a maximum.
        let max_ctas = self.max_ctas.or(self.min_ctas.and(Some(MOST_CHANNELS)));
        if self.bootstrap_roots == Some(0) {
            return Err(Error::invalid(
                call,
                "`bootstrap_roots` must be at least 1, but is 0",
            ));
        }

        let mut raw = ncclConfig_t::initializer();
        raw.blocking = 1;
        raw.maxCTAs = number("max_ctas", max_ctas, 1, MOST_CHANNELS)?;
        raw.minCTAs = number(
            "min_ctas",
            self.min_ctas,
            1,
            max_ctas.unwrap_or(MOST_CHANNELS),
        )?;
        raw.cgaClusterSize = number("cga_cluster_size", self.cga_cluster_size, 0, 8)?;
        raw.nvlsCTAs = number("nvls_ctas", self.nvls_ctas, 1, MOST_CHANNELS)?;
        raw.nChannelsPerNetPeer = number(
            "channels_per_net_peer",
            self.channels_per_net_peer,
            1,
            MOST_CHANNELS,
        )?;
        raw.trafficClass = number("traffic_class", self.traffic_class, 0, c_int::MAX as u32)?;
        raw.CTAPolicy = self.cta_policy.map_or(c_int::MIN, |policy| policy as c_int);
        raw.splitShare = switch(self.split_share);
        raw.shrinkShare = switch(self.shrink_share);
        raw.collnetEnable = switch(self.collnet);
        raw.nvlinkCentricSched = switch(self.nvlink_centric_sched);
        raw.netName = intern(call, "net_name", self.net_name.as_deref())?;
        raw.commName = intern(call, "name", self.name.as_deref())?;

        let trace_dir = (self.trace_dir.clone())
            .or_else(|| nccl_sys::env_path("NCCL_RS_TRACE_DIR"))
            .unwrap_or_else(default_trace_dir);
        let options = Options {
            name: self.name.as_deref().unwrap_or(default_name).to_owned(),
            timeout: resolve_timeout(call, self.timeout, environment::get("NCCL_RS_TIMEOUT"))?,
            trace_dir: Some(trace_dir),
        };
        Ok(Settings {
            config: self.clone(),
            raw: RawConfig(raw),
            options,
        })
    }

    pub(crate) fn shares_with_split(&self) -> bool {
        environment::switch("NCCL_COMM_SPLIT_SHARE_RESOURCES")
            .or(self.split_share)
            .unwrap_or(false)
    }

    pub(crate) fn shares_with_shrunk(&self) -> bool {
        environment::switch("NCCL_COMM_SHRINK_SHARE_RESOURCES")
            .or(self.shrink_share)
            .unwrap_or(false)
    }

    pub(crate) fn shares_resources(&self) -> bool {
        self.shares_with_split() || self.shares_with_shrunk()
    }

    /// Whether other comms, or CollNet, may use the connections of this comm's calls.
    pub(crate) fn lends_connections(&self) -> bool {
        let collnet = environment::switch("NCCL_COLLNET_ENABLE").or(self.collnet);
        self.shares_resources() || collnet == Some(true)
    }
}

/// One for each user, since the first to make a folder owns it.
fn default_trace_dir() -> PathBuf {
    #[cfg(unix)]
    // SAFETY: it takes no pointers, and cannot fail.
    let name = format!("nccl-trace-{}", unsafe { libc::geteuid() });
    // The temporary folder is the user's own.
    #[cfg(windows)]
    let name = "nccl-trace";
    std::env::temp_dir().join(name)
}

/// A [`Config`] that has been checked, in the forms that NCCL and the host channel take.
#[derive(Clone)]
pub(crate) struct Settings {
    pub config: Config,
    pub raw: RawConfig,
    pub options: Options,
}

#[derive(Clone, Copy)]
pub(crate) struct RawConfig(ncclConfig_t);

// SAFETY: its only pointers are to immutable strings that are never freed.
unsafe impl Send for RawConfig {}
// SAFETY: as for `Send`.
unsafe impl Sync for RawConfig {}

impl RawConfig {
    pub fn get(self) -> ncclConfig_t {
        self.0
    }
}

fn resolve_timeout(
    call: &'static str,
    set: Option<Duration>,
    variable: Option<String>,
) -> Result<Duration> {
    let timeout = match set {
        Some(timeout) => timeout,
        None => Options::timeout_from(variable.as_deref())
            .map_err(|reason| Error::invalid(call, reason))?,
    };
    if timeout.is_zero() {
        return Err(Error::invalid(call, "`timeout` must be above 0, but is 0"));
    }
    Ok(timeout.min(Options::FOREVER))
}

/// NCCL keeps a comm's name by pointer, even past `ncclCommDestroy`, so each distinct one is kept.
fn intern(call: &'static str, setting: &str, text: Option<&str>) -> Result<*const c_char> {
    static KEPT: Mutex<BTreeSet<&'static CStr>> = Mutex::new(BTreeSet::new());
    let Some(text) = text else {
        return Ok(std::ptr::null());
    };
    let text = CString::new(text).map_err(|_| {
        Error::invalid(
            call,
            format!("`{setting}` must hold no NUL, but is {text:?}"),
        )
    })?;
    let mut kept = KEPT.lock();
    let known = kept.get(text.as_c_str()).copied();
    let text = known.unwrap_or_else(|| Box::leak(text.into_boxed_c_str()));
    kept.insert(text);
    Ok(text.as_ptr())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timeouts_are_read_as_people_type_them() {
        let read = |text: &str| resolve_timeout("test", None, Some(text.to_owned()));
        assert_eq!(read("30").unwrap(), Duration::from_secs(30));
        assert_eq!(read("0.5").unwrap(), Duration::from_millis(500));
        assert_eq!(read("30 s").unwrap(), Duration::from_secs(30));
        assert_eq!(read("inf").unwrap(), Options::FOREVER);
        for bad in ["0", "-1", "soon", "500ms", "NaN"] {
            assert!(read(bad).unwrap_err().to_string().contains(bad));
        }
    }

    #[test]
    fn a_minimum_alone_gets_a_maximum() {
        let raw = Config::new()
            .min_ctas(4)
            .resolve("test", "world")
            .unwrap()
            .raw
            .get();
        assert_eq!((raw.minCTAs, raw.maxCTAs), (4, 64));
    }

    #[test]
    fn bad_settings_are_named() {
        let refusal = |config: Config| config.resolve("test", "world").err().unwrap().to_string();
        assert_eq!(
            refusal(Config::new().min_ctas(9).max_ctas(8)),
            "test: `min_ctas` must be from 1 to 8, but is 9"
        );
        assert!(refusal(Config::new().name("a\0b")).contains("`name` must hold no NUL"));
    }
}
