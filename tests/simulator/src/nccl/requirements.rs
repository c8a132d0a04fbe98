//! What a device communicator is asked for.

use super::Status;
use super::teams::Team;
use crate::ffi::{In, Out};

pub const MAX_GIN_CONTEXTS: usize = 4;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Requirements {
    pub resources: In<Resource>,
    pub teams: In<TeamRequirement>,
    pub lsa_multimem: bool,
    pub barriers: i32,
    pub lsa_barriers: i32,
    pub rail_barriers: i32,
    _low_latency_blocks_and_slots: [i32; 2],
    pub force_gin: bool,
    _gin_contexts: i32,
    pub gin_signals: i32,
    pub gin_counters: i32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Resource {
    pub next: In<Resource>,
    pub size: usize,
    pub align: usize,
    pub out_buffer: Out<u32>,
    gin_signals: i32,
    gin_counters: i32,
    out_first_signal: Out<u32>,
    out_first_counter: Out<u32>,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct TeamRequirement {
    pub next: In<TeamRequirement>,
    pub team: Team,
    pub multimem: bool,
    _out_multimem: Out<u64>,
}

const _: () = assert!(
    size_of::<Requirements>() == 56
        && size_of::<Resource>() == 56
        && size_of::<TeamRequirement>() == 32
);

impl Resource {
    fn buffer(size: usize, align: usize, out_buffer: Out<u32>) -> Self {
        let (out_first_signal, out_first_counter) = (Out::null(), Out::null());
        Self {
            next: In::null(),
            size,
            align,
            out_buffer,
            gin_signals: 0,
            gin_counters: 0,
            out_first_signal,
            out_first_counter,
        }
    }
}

/// NCCL multiplies these as `int`, unchecked.
fn count(what: &str, value: i64) -> usize {
    require!(
        (0..=i32::MAX.into()).contains(&value),
        "{what} is {value}, which is negative or overflows"
    );
    value as usize
}

pub fn lsa_barrier_bytes(team: Team, barriers: i32) -> usize {
    4 * count(
        "the size of the LSA barriers",
        (3 + i64::from(team.size)) * i64::from(barriers),
    )
}

pub fn gin_barrier_bytes(barriers: i32) -> usize {
    4 * count(
        "the size of the GIN barriers",
        MAX_GIN_CONTEXTS as i64 * i64::from(barriers),
    )
}

#[unsafe(no_mangle)]
extern "C" fn ncclLsaBarrierCreateRequirement(
    team: Team,
    barriers: i32,
    handle: Out<[u32; 2]>,
    out: Out<Resource>,
) -> Status {
    handle.at(4).set(barriers);
    out.set(Resource::buffer(
        lsa_barrier_bytes(team, barriers),
        4,
        handle.at(0),
    ));
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn ncclGinBarrierCreateRequirement(
    _comm: usize,
    _team: Team,
    barriers: i32,
    handle: Out<[u32; 2]>,
    out: Out<Resource>,
) -> Status {
    let buffer = Resource::buffer(gin_barrier_bytes(barriers), 4, handle.at(4));
    out.set(Resource {
        gin_signals: barriers,
        out_first_signal: handle.at(0),
        ..buffer
    });
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn ncclLLA2ACalcSlots(elements: i32, element_size: i32) -> i32 {
    count(
        "the number of slots",
        i64::from(elements) * ((i64::from(element_size) + 7) / 8),
    ) as i32
}

#[unsafe(no_mangle)]
extern "C" fn ncclLLA2ACreateRequirement(
    blocks: i32,
    slots: i32,
    handle: Out<[u32; 2]>,
    out: Out<Resource>,
) -> Status {
    handle.at(4).set(slots);
    let bytes = (16 * i64::from(blocks)).saturating_mul(1 + 2 * i64::from(slots));
    out.set(Resource::buffer(
        count("the size of the all-to-all's buffer", bytes),
        16,
        handle.at(0),
    ));
    Ok(())
}
