//! Checking a run's results, whichever library or graph holds its buffers.

use std::ops::Range;

use anyhow::{Result, ensure};
use nccl::Comm;
use nccl::cudarc::driver::result;

use crate::case::Case;
use crate::model::Model;
use crate::ranks::{apart, total};

/// Stands in a receive buffer before a check. No reduction of the model's values gives it.
pub const UNWRITTEN: u8 = 0x7f;

/// GPU memory by its address, so that it can be reached while a run has borrowed its buffer.
#[derive(Clone, Copy)]
pub struct Region {
    address: u64,
    bytes: usize,
}

impl Region {
    /// # Safety
    ///
    /// That much GPU memory stays at `address` for as long as the region, or work queued on it, lasts.
    pub unsafe fn new(address: u64, bytes: usize) -> Self {
        Self { address, bytes }
    }

    pub fn address(self) -> u64 {
        self.address
    }

    pub fn bytes(self) -> usize {
        self.bytes
    }

    pub fn part(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.bytes);
        Self {
            address: self.address + range.start as u64,
            bytes: range.len(),
        }
    }

    /// Copies `bytes` to its start, on the comm's stream.
    pub fn write(self, comm: &Comm, bytes: &[u8]) -> Result<()> {
        let (to, stream) = (self.part(0..bytes.len()).address, comm.stream());
        comm.context().bind_to_thread()?;
        // SAFETY: the range lies in the region, and `bytes` is borrowed until the copy is over.
        unsafe { result::memcpy_htod_async(to, bytes, stream.cu_stream()) }?;
        Ok(stream.synchronize()?)
    }

    pub fn read(self, comm: &Comm) -> Result<Vec<u8>> {
        let (mut bytes, stream) = (vec![0; self.bytes], comm.stream());
        comm.context().bind_to_thread()?;
        // SAFETY: both are equally long, and `bytes` is not touched until the copy is over.
        unsafe { result::memcpy_dtoh_async(&mut bytes, self.address, stream.cu_stream()) }?;
        stream.synchronize()?;
        Ok(bytes)
    }
}

/// The buffers of a call. One in place uses only `recv`.
#[derive(Clone, Copy)]
pub struct Regions {
    pub send: Region,
    pub recv: Region,
}

/// Has `run` complete `calls` on fresh data, and counts the wrong elements of all ranks.
pub fn count_wrong(
    comm: &Comm,
    calls: &[(Case, Regions)],
    seed: usize,
    run: impl FnOnce() -> Result<()>,
) -> Result<u64> {
    let each = || {
        calls.iter().enumerate().map(|(index, &(case, regions))| {
            let model = Model::new(case, seed * calls.len() + index);
            (model, used(&case, regions, comm.rank()))
        })
    };
    apart(comm, || {
        each().try_for_each(|(model, Regions { send, recv })| {
            if (send.address, send.bytes) != (recv.address, recv.bytes) {
                recv.write(comm, &vec![UNWRITTEN; recv.bytes])?;
            }
            send.write(comm, &model.input(comm.rank()))
        })
    })?;
    run()?;
    let wrong: usize = apart(comm, || {
        each()
            .map(|(model, used)| Ok(model.count_wrong(comm.rank(), &used.recv.read(comm)?)))
            .sum()
    })?;
    total(comm, wrong as u64)
}

/// Fails if a side gave wrong elements.
pub fn require_right(side: &str, wrong: u64) -> Result<()> {
    ensure!(wrong == 0, "{side} gave {wrong} wrong elements");
    Ok(())
}

/// What `case` reads and writes. In place, the shorter of the two is this rank's part of the longer.
fn used(case: &Case, Regions { send, recv }: Regions, rank: usize) -> Regions {
    let range = |bytes| match case.in_place && bytes < case.bytes() {
        true => rank * bytes..(rank + 1) * bytes,
        false => 0..bytes,
    };
    let (send_bytes, recv_bytes) = case.buffer_bytes();
    Regions {
        send: if case.in_place { recv } else { send }.part(range(send_bytes)),
        recv: recv.part(range(recv_bytes)),
    }
}
