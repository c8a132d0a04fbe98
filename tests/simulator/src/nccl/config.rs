//! `ncclConfig_t`.

use super::Error;
use crate::env;
use crate::ffi::In;
use std::ffi::c_char;

const UNSET: i32 = i32::MIN;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct RawConfig {
    size: usize,
    magic: u32,
    version: u32,
    blocking: i32,
    cga_cluster_size: i32,
    min_ctas: i32,
    max_ctas: i32,
    net_name: In<c_char>,
    split_share: i32,
    traffic_class: i32,
    comm_name: In<c_char>,
    collnet_enable: i32,
    cta_policy: i32,
    shrink_share: i32,
    nvls_ctas: i32,
    channels_per_net_peer: i32,
    nvlink_centric_sched: i32,
}

const _: () = assert!(size_of::<RawConfig>() == 80);

#[derive(Clone)]
pub struct Config {
    pub blocking: bool,
    pub split_share: bool,
    pub shrink_share: bool,
    /// The caller's pointer, which NCCL keeps, and the text that was there.
    name: (In<c_char>, Option<String>),
}

impl RawConfig {
    fn validate(self) -> Result<Self, Error> {
        if self.magic != 0xcafe_beef {
            return Err(warned!(
                INVALID_ARGUMENT,
                "ncclConfig_t was not made with NCCL_CONFIG_INITIALIZER"
            ));
        }
        require!(
            self.size >= size_of::<Self>() && self.version >= 22800,
            "ncclConfig_t has size {} and version {}",
            self.size,
            self.version
        );
        let limits = [
            ("blocking", self.blocking, 0..=1),
            ("cgaClusterSize", self.cga_cluster_size, 0..=i32::MAX),
            // An unset maximum is the least integer, so a minimum alone is refused.
            ("minCTAs", self.min_ctas, 1..=self.max_ctas),
            ("maxCTAs", self.max_ctas, 1..=i32::MAX),
            ("splitShare", self.split_share, 0..=1),
            ("collnetEnable", self.collnet_enable, 0..=1),
            ("CTAPolicy", self.cta_policy, 0..=2),
            ("shrinkShare", self.shrink_share, 0..=1),
            ("nvlsCTAs", self.nvls_ctas, 1..=i32::MAX),
            ("nChannelsPerNetPeer", self.channels_per_net_peer, 1..=64),
            ("nvlinkCentricSched", self.nvlink_centric_sched, 0..=1),
        ];
        for (field, value, allowed) in limits {
            if value != UNSET && !allowed.contains(&value) {
                return Err(warned!(
                    INVALID_ARGUMENT,
                    "Invalid config {field} attribute value {value}"
                ));
            }
        }
        match self.net_name.text() {
            Some(name) if !name.eq_ignore_ascii_case("socket") => {
                Err(warned!(INVALID_USAGE, "network {name} not found"))
            }
            _ => Ok(self),
        }
    }
}

impl Config {
    pub fn parse(raw: In<RawConfig>) -> Result<Self, Error> {
        let raw = raw.get().map(RawConfig::validate).transpose()?;
        let name = raw.map_or(In::null(), |raw| raw.comm_name);
        Ok(Self {
            blocking: env::nccl_number("NCCL_COMM_BLOCKING", raw.map_or(UNSET, |raw| raw.blocking))
                != 0,
            split_share: raw.is_some_and(|raw| raw.split_share == 1),
            shrink_share: raw.is_some_and(|raw| raw.shrink_share == 1),
            name: (name, name.text()),
        })
    }

    /// Reads the name through the kept pointer. A string that was freed no longer reads the same.
    pub fn check_name(&self) {
        let (pointer, name) = &self.name;
        require!(
            pointer.text() == *name,
            "use after free of the commName {name:?}, whose pointer NCCL keeps"
        );
    }
}
