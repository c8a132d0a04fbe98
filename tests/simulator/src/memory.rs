//! Device and pinned memory, checked at every access.
//!
//! Device addresses lie where the host cannot map anything, so a host access to one faults.
//! Neither kind of address is ever given out twice.

use crate::env;
use crate::handles::Live;
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock};

/// What new memory and aborted work hold.
pub const JUNK: u8 = 0xa5;
/// What NCCL's allocator rounds sizes up to.
pub const GRANULE: usize = 2 << 20;
const DEVICE_START: u64 = 1 << 52;
const PINNED_ARENA_BYTES: usize = 64 << 30;
/// The gap after each allocation; a multiple of every page size.
const GAP: usize = 64 << 10;

static TABLE: Mutex<BTreeMap<u64, Arc<Allocation>>> = Mutex::new(BTreeMap::new());
/// Bytes in use on each device; `None` is the host.
static USED: Mutex<BTreeMap<Option<usize>, usize>> = Mutex::new(BTreeMap::new());
static PINNED_ARENA: LazyLock<u64> = LazyLock::new(|| map(0, PINNED_ARENA_BYTES, libc::PROT_NONE));
pub static CAPACITY: LazyLock<usize> =
    LazyLock::new(|| env::setting("NCCL_SIM_MEMORY_MIB", 4096) << 20);

/// Who made an allocation, and so who may free it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Origin {
    Driver,
    Pinned,
    NcclAllocator,
    NcclInternal,
    /// A second address of another allocation.
    Mapping,
}

pub struct Allocation {
    pub base: u64,
    /// The size asked for, which bounds every access.
    pub len: usize,
    /// The size that the driver reports.
    pub reserved: usize,
    pub origin: Origin,
    pub device: usize,
    pub registrations: AtomicUsize,
    /// The host address of the contents.
    data: usize,
    /// The owner of the contents, if it is a mapping.
    original: Option<Arc<Allocation>>,
    _live: Option<Live>,
}

impl Origin {
    fn pool(self, device: usize) -> Option<usize> {
        (self != Origin::Pinned).then_some(device)
    }
}

/// Maps fresh pages anywhere if `address` is 0, else over that part of the pinned arena.
fn map(address: u64, len: usize, protection: i32) -> u64 {
    let fixed = if address == 0 { 0 } else { libc::MAP_FIXED };
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | fixed;
    // SAFETY: a fixed mapping only replaces pages of the arena that the caller owns.
    let mapped = unsafe { libc::mmap(address as *mut _, len, protection, flags, -1, 0) };
    assert!(
        mapped != libc::MAP_FAILED,
        "mmap: {}",
        std::io::Error::last_os_error()
    );
    mapped as u64
}

pub fn used(device: usize) -> usize {
    USED.lock().get(&Some(device)).copied().unwrap_or(0)
}

/// Gives the address of `len` bytes of junk, or `None` if they do not fit. Zero bytes are at 0.
pub fn allocate(origin: Origin, device: usize, len: usize) -> Option<u64> {
    static NEXT_PINNED: AtomicUsize = AtomicUsize::new(0);
    if len == 0 {
        return Some(0);
    }
    let reserved = len.checked_next_multiple_of(if origin == Origin::NcclAllocator {
        GRANULE
    } else {
        1
    })?;
    {
        let mut used = USED.lock();
        let used = used.entry(origin.pool(device)).or_default();
        *used = used
            .checked_add(reserved)
            .filter(|total| *total <= *CAPACITY)?;
    }
    let (base, data) = if origin == Origin::Pinned {
        let stride = len.next_multiple_of(GAP) + GAP;
        let offset = NEXT_PINNED.fetch_add(stride, SeqCst);
        assert!(
            offset + stride <= PINNED_ARENA_BYTES,
            "out of addresses for pinned memory"
        );
        let base = map(
            *PINNED_ARENA + offset as u64,
            len,
            libc::PROT_READ | libc::PROT_WRITE,
        );
        (base, base as *mut u8)
    } else {
        // SAFETY: `malloc` has no preconditions.
        (
            device_addresses(reserved),
            unsafe { libc::malloc(len) }.cast(),
        )
    };
    assert!(!data.is_null(), "the host has no room for {len} bytes");
    // SAFETY: `data` has just been allocated with `len` bytes.
    unsafe { data.write_bytes(JUNK, len) };
    let _live = (origin != Origin::NcclInternal).then(|| Live::new("allocation"));
    let registrations = AtomicUsize::new(0);
    let allocation = Allocation {
        base,
        len,
        reserved,
        origin,
        device,
        registrations,
        data: data as usize,
        original: None,
        _live,
    };
    TABLE.lock().insert(base, Arc::new(allocation));
    Some(base)
}

pub fn device_addresses(len: usize) -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(DEVICE_START);
    NEXT.fetch_add((len + GAP).next_multiple_of(GRANULE) as u64, SeqCst)
}

pub fn map_again(base: u64, original: Arc<Allocation>) {
    let mapping = Allocation {
        base,
        origin: Origin::Mapping,
        registrations: AtomicUsize::new(0),
        _live: Some(Live::new("allocation")),
        original: Some(original.clone()),
        ..*original
    };
    TABLE.lock().insert(base, Arc::new(mapping));
}

pub fn free(origin: Origin, base: u64) {
    if base == 0 {
        return;
    }
    let Some(allocation) = TABLE.lock().remove(&base) else {
        misuse!("free of {base:#x}, which was freed already or is not the start of an allocation")
    };
    let made_by = allocation.origin;
    require!(
        made_by == origin,
        "{made_by:?} memory at {base:#x} was freed as {origin:?} memory"
    );
    require!(
        allocation.registrations.load(SeqCst) == 0,
        "free of {base:#x}, which is still registered"
    );
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.original.is_some() {
            return;
        }
        *USED
            .lock()
            .entry(self.origin.pool(self.device))
            .or_default() -= self.reserved;
        if self.origin == Origin::Pinned {
            map(self.base, self.len, libc::PROT_NONE);
        } else {
            // SAFETY: `data` came from `malloc`, and every access holds the allocation.
            unsafe { libc::free(self.data as *mut _) };
        }
    }
}

/// Whether the address is or once was device or pinned memory, as against pageable.
pub fn is_known_to_driver(address: u64) -> bool {
    address >= DEVICE_START || address.wrapping_sub(*PINNED_ARENA) < PINNED_ARENA_BYTES as u64
}

/// The live allocation that holds `address`, or that ends less than `slack` bytes before it.
fn near(address: u64, slack: usize) -> Option<Arc<Allocation>> {
    let table = TABLE.lock();
    let (base, allocation) = table.range(..=address).next_back()?;
    (address - base < (allocation.reserved + slack) as u64).then(|| allocation.clone())
}

pub fn find(address: u64) -> Option<Arc<Allocation>> {
    near(address, 0)
}

/// A range of addresses. It keeps nothing alive: each use looks the memory up again.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Span {
    pub address: u64,
    pub len: usize,
    /// The call that uses it, for messages.
    pub user: &'static str,
}

impl Span {
    pub fn new(user: &'static str, address: u64, len: usize) -> Self {
        require!(
            address.checked_add(len as u64).is_some(),
            "{user}: {len} bytes at {address:#x} overflow"
        );
        Self { address, len, user }
    }

    /// The `index`th piece of `len` bytes.
    pub fn piece(self, index: usize, len: usize) -> Self {
        Self {
            address: self.address + (index * len) as u64,
            len,
            ..self
        }
    }

    pub fn overlaps(self, other: Span) -> bool {
        self.address.max(other.address)
            < (self.address + self.len as u64).min(other.address + other.len as u64)
    }

    /// The allocation that holds all of this span.
    pub fn allocation(self) -> Arc<Allocation> {
        let Span { address, len, user } = self;
        let Some(allocation) = near(address, GAP) else {
            match is_known_to_driver(address) {
                true => misuse!("{user}: use after free of {len} bytes at {address:#x}"),
                false => misuse!("{user}: {address:#x} is neither device nor pinned memory"),
            }
        };
        let (offset, size) = ((address - allocation.base) as usize, allocation.len);
        require!(
            offset + len <= size,
            "{user}: out of bounds: {len} bytes at offset {offset} of an allocation of {size}"
        );
        allocation
    }

    /// Checks that a kernel on `device` may use this span now.
    pub fn check_on(self, device: usize) {
        if self.len > 0 {
            let owner = self.allocation();
            require!(
                owner.origin == Origin::Pinned || owner.device == device,
                "{}: wrong device: memory of device {} is used on device {device}",
                self.user,
                owner.device
            );
        }
    }

    fn access(self, touch: impl FnOnce(*mut u8)) {
        if self.len > 0 {
            let allocation = self.allocation();
            touch((allocation.data + (self.address - allocation.base) as usize) as *mut u8);
        }
    }

    pub fn read(self) -> Vec<u8> {
        let mut bytes = Vec::new();
        // SAFETY: `access` gives `len` live bytes, all initialised.
        self.access(|data| bytes = unsafe { std::slice::from_raw_parts(data, self.len) }.to_vec());
        bytes
    }

    pub fn write(self, bytes: &[u8]) {
        assert_eq!(bytes.len(), self.len);
        // SAFETY: `access` gives `len` live bytes.
        self.access(|data| unsafe { data.copy_from(bytes.as_ptr(), self.len) });
    }

    pub fn fill(self, byte: u8) {
        // SAFETY: `access` gives `len` live bytes.
        self.access(|data| unsafe { data.write_bytes(byte, self.len) });
    }
}
