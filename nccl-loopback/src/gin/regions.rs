//! Registered memory, and the check of every offset into it.
//!
//! Ranks register in the same order, so a region's serial number names it on all of them and
//! registering waits for no peer.

use std::collections::BTreeMap;
use std::ptr;

use crate::error::{Error, Result};

/// A position in a region, as ranks name it to each other.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Place {
    pub region: u64,
    pub offset: u64,
}

/// A position in this process.
#[derive(Clone, Copy)]
pub enum Memory {
    Host(usize),
    Device(u64),
}

impl Memory {
    pub fn after(self, bytes: u64) -> Self {
        match self {
            Self::Host(address) => Self::Host(address + bytes as usize),
            Self::Device(address) => Self::Device(address + bytes),
        }
    }
}

pub fn host_pointer(address: usize) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address)
}

#[derive(Default)]
pub struct Regions {
    live: BTreeMap<u64, (Memory, u64)>,
    latest: u64,
}

impl Regions {
    /// Numbers start at one, since NCCL takes a null handle for a failure.
    ///
    /// # Safety
    /// The memory stays valid until it is removed.
    pub unsafe fn insert(&mut self, start: Memory, bytes: u64) -> u64 {
        self.latest += 1;
        self.live.insert(self.latest, (start, bytes));
        self.latest
    }

    pub fn remove(&mut self, region: u64) -> Result {
        let removed = self.live.remove(&region);
        removed.map(drop).ok_or_else(|| unregistered("the memory"))
    }

    /// Whether a peer that names this region is ahead of us.
    pub fn is_to_come(&self, region: u64) -> bool {
        region > self.latest
    }

    pub fn was_removed(&self, region: u64) -> bool {
        (1..=self.latest).contains(&region) && !self.live.contains_key(&region)
    }

    /// Where `bytes` at `place` are. `role` names them in an error.
    pub fn locate(&self, role: &str, place: Place, bytes: u64) -> Result<Memory> {
        let Place { region, offset } = place;
        let &(start, size) = self.live.get(&region).ok_or_else(|| unregistered(role))?;
        if offset > size || bytes > size - offset {
            return Err(Error::invalid(format!(
                "{role} is out of bounds: {bytes} bytes at offset {offset} of {size}"
            )));
        }
        Ok(start.after(offset))
    }

    pub fn locate_target(&self, place: Place, bytes: u64) -> Result<Memory> {
        self.locate("a put's target", place, bytes)
    }

    pub fn locate_signal(&self, place: Place) -> Result<u64> {
        match self.locate("a signal", place, 8)? {
            Memory::Device(address) if address % 8 == 0 => Ok(address),
            _ => Err(Error::invalid(
                "a signal must be an aligned word of device memory",
            )),
        }
    }
}

fn unregistered(role: &str) -> Error {
    Error::invalid(format!("{role} is not in a registered window"))
}
