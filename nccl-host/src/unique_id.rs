//! The token with which ranks find each other.

use std::{
    fmt,
    net::{IpAddr, Ipv6Addr, SocketAddr},
    str::FromStr,
};

use crate::{
    Error,
    net::{Network, Secret},
    rendezvous,
    vars::Vars,
};

const MAGIC: &[u8; 7] = b"nccl-id";
const VERSION: u8 = 1;
/// Bytes of checksum, which turn a damaged id into an error here and not a failed connection.
const CHECK: usize = 6;

/// The address of a meeting point and the secret that admits ranks to it. Make one on any process,
/// send it to every rank, and pass it to [`Channel::join`](crate::Channel::join).
///
/// It serves one job. Its bytes and its `Display` form contain the secret.
#[derive(Clone, PartialEq, Eq, Hash)]
#[doc(alias = "ncclUniqueId")]
pub struct UniqueId {
    pub(crate) address: SocketAddr,
    pub(crate) secret: Secret,
}

impl UniqueId {
    /// The length of [`to_bytes`](Self::to_bytes).
    pub const LEN: usize = 64;

    /// Opens a meeting point on a thread of this process, which need not be a rank but must live
    /// until the ranks have met. A meeting point at which nobody waits closes after an hour.
    pub fn new() -> Result<Self, Error> {
        let network = Network::new(&Vars::of_this_process())?;
        Self::open(&network, network.public_address(false)?)
    }

    pub(crate) fn open(network: &Network, ip: IpAddr) -> Result<Self, Error> {
        let (listener, address) = network.listen(ip)?;
        let secret = Secret::random();
        rendezvous::open(listener, secret, None)?;
        Ok(Self { address, secret })
    }

    /// The id in a form that is the same on every platform.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        let ip = match self.address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        let port = self.address.port().to_le_bytes();
        let mut bytes = [&MAGIC[..], &[VERSION], &ip.octets(), &port, &self.secret.0].concat();
        bytes.extend_from_slice(&Secret::PUBLIC.derive(&[&bytes]).0[..CHECK]);
        std::array::from_fn(|i| bytes[i])
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        let bad = |problem: String| Err(Error::BadId(problem));
        if bytes.len() != Self::LEN {
            return bad(format!("expected {} bytes, got {}", Self::LEN, bytes.len()));
        }
        let Some([version, fields @ ..]) = bytes.strip_prefix(MAGIC) else {
            return bad("it was not made by UniqueId::new".into());
        };
        if *version != VERSION {
            return bad(format!(
                "it has version {version}, and this build reads {VERSION}"
            ));
        }
        let ip = Ipv6Addr::from(std::array::from_fn::<u8, 16, _>(|i| fields[i]));
        let port = u16::from_le_bytes([fields[16], fields[17]]);
        let id = Self {
            address: SocketAddr::new(ip.to_canonical(), port),
            secret: Secret(std::array::from_fn(|i| fields[18 + i])),
        };
        if id.to_bytes() != bytes {
            return bad("its checksum is wrong".into());
        }
        Ok(id)
    }
}

impl fmt::Debug for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UniqueId")
            .field("address", &self.address)
            .finish_non_exhaustive()
    }
}

impl fmt::Display for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.to_bytes()))
    }
}

impl FromStr for UniqueId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut bytes = [0; Self::LEN];
        hex::decode_to_slice(text.trim(), &mut bytes).map_err(|error| {
            Error::BadId(format!(
                "expected {} hexadecimal digits ({error})",
                2 * Self::LEN
            ))
        })?;
        Self::from_bytes(&bytes)
    }
}

#[cfg(feature = "serde")]
impl serde::Serialize for UniqueId {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(feature = "serde")]
impl<'de> serde::Deserialize<'de> for UniqueId {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?
            .parse()
            .map_err(serde::de::Error::custom)
    }
}
