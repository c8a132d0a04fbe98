//! Device communicators.

use super::comm::{Comm, digest};
use super::group::{self, Phase};
use super::requirements::{
    MAX_GIN_CONTEXTS, Requirements, Resource, gin_barrier_bytes, lsa_barrier_bytes,
};
use super::teams::Team;
use super::window::{self, Descriptor};
use super::{Error, Status};
use crate::env;
use crate::ffi::{In, Out};
use crate::handles::{self, Live};
use crate::memory::{self, Origin, Span};
use crate::net::Topic;
use std::collections::BTreeSet;
use std::iter::successors;

/// Resource handles count in these.
const BUFFER_UNIT: usize = 128;
const GIN_PROXY: u8 = 2;

#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq)]
struct DevComm {
    rank: i32,
    size: i32,
    size_reciprocal: u32,
    lsa_rank: i32,
    lsa_size: i32,
    lsa_size_reciprocal: u32,
    window_table: u64,
    resource_window: u64,
    resource_window_inlined: Descriptor,
    lsa_multimem: u64,
    lsa_barrier_buffer: u32,
    lsa_barriers: i32,
    rail_barrier_first_signal: i32,
    rail_barrier_buffer: u32,
    gin_contexts: u8,
    gin_types: [u8; MAX_GIN_CONTEXTS],
    gin_handles: [u64; MAX_GIN_CONTEXTS],
    gin_signal_base: i32,
    gin_signals: i32,
    gin_counter_base: i32,
    gin_counters: i32,
    gin_signal_shadows: u64,
}

const _: () = assert!(size_of::<DevComm>() == 200);

/// A comm's share of the device API.
#[derive(Default)]
pub struct DeviceState {
    /// Windows' descriptors in device memory.
    pub descriptors: BTreeSet<u64>,
    /// Set by the first request for GIN, even one that fails.
    gin_marked: bool,
    gin_contexts: usize,
    /// Each with the address of its resource buffer.
    devcomms: Vec<(DevComm, u64, Live)>,
}

impl DeviceState {
    pub fn gin_is_broken(&self) -> bool {
        self.gin_marked && self.gin_contexts == 0
    }

    pub fn free_descriptor(&mut self, handle: u64) {
        if self.descriptors.remove(&handle) {
            memory::free(Origin::NcclInternal, handle);
        }
    }

    /// A comm's end frees the descriptors, and leaks the devcomms that are left.
    pub fn abandon(&mut self) {
        std::mem::take(&mut self.descriptors)
            .into_iter()
            .for_each(|handle| memory::free(Origin::NcclInternal, handle));
        self.devcomms.drain(..).for_each(std::mem::forget);
    }

    fn request_gin(&mut self) -> Status {
        if std::mem::replace(&mut self.gin_marked, true) {
            return Ok(());
        }
        if env::setting("NCCL_SIM_GIN", 0) == 0 {
            return Err(warned!(INVALID_USAGE, "GIN not supported."));
        }
        if env::nccl_number("NCCL_GIN_ENABLE", 1) == 0 {
            return Err(warned!(INTERNAL, "GIN is disabled."));
        }
        self.gin_contexts =
            (env::nccl_number("NCCL_GIN_NCONTEXTS", 4) as usize).clamp(1, MAX_GIN_CONTEXTS);
        Ok(())
    }
}

/// NCCL's copy of the requirements.
struct Request {
    wanted: Requirements,
    resources: Vec<Resource>,
    multimem_teams: Vec<Team>,
}

fn reciprocal(divisor: i32) -> u32 {
    (u32::MAX / divisor as u32).wrapping_add((divisor as u32).is_power_of_two().into())
}

impl Request {
    fn negotiate(&self, comm: &Comm) -> Status {
        let (wanted, members) = (&self.wanted, &comm.roster().members);
        let many_hosts = members.iter().any(|member| member.host != members[0].host);
        if many_hosts || wanted.force_gin || wanted.gin_signals != 0 || wanted.gin_counters != 0 {
            comm.state.lock().device.request_gin()?;
        }
        if let Some(team) = self.multimem_teams.first().filter(|_| !wanted.lsa_multimem) {
            require!(
                *team == Team::lsa(comm),
                "ncclDevCommCreate loops for ever on multimem for {team:?}, which is not the LSA team"
            );
        }
        if wanted.lsa_multimem || !self.multimem_teams.is_empty() {
            return Err(warned!(
                INVALID_ARGUMENT,
                "Multicast support requested for team but none available on system."
            ));
        }
        Ok(())
    }

    async fn create(self, comm: &Comm) -> Result<DevComm, Error> {
        self.negotiate(comm)?;
        let Request {
            wanted, resources, ..
        } = self;
        let (lsa_barriers, rail_barriers) = (
            wanted.barriers.max(wanted.lsa_barriers),
            wanted.barriers.max(wanted.rail_barriers),
        );
        let buffers = digest(
            resources
                .iter()
                .map(|resource| (resource.size, resource.align))
                .collect::<Vec<_>>(),
        );
        let counts = [
            lsa_barriers,
            rail_barriers,
            wanted.gin_signals,
            wanted.gin_counters,
            wanted.force_gin.into(),
        ];
        require!(
            counts.iter().all(|count| *count >= 0),
            "ncclDevCommCreate: a count in {counts:?} is negative"
        );
        let [lsa, rail, signals, counters, forced] = counts.map(|count| count as u64);
        let what =
            "a devcomm's LSA barriers, rail barriers, signals, counters, forced GIN or buffers";
        window::agree(
            comm,
            Topic::DevComm,
            what,
            [lsa, rail, signals, counters, forced, buffers],
        )
        .await?;

        let (lsa, size) = (Team::lsa(comm), comm.roster().size as i32);
        let mut total = 0_usize;
        let mut place = |size: usize, align: usize| {
            let offset = total
                .checked_next_multiple_of(align.max(BUFFER_UNIT))
                .ok_or(Error::CUDA)?;
            total = offset.saturating_add(size);
            Ok::<_, Error>((offset / BUFFER_UNIT) as u32)
        };
        let mut devcomm = DevComm {
            rank: comm.roster().rank as i32,
            size,
            size_reciprocal: reciprocal(size),
            lsa_rank: lsa.rank,
            lsa_size: lsa.size,
            lsa_size_reciprocal: reciprocal(lsa.size),
            window_table: handles::fresh() as u64,
            rail_barrier_buffer: place(gin_barrier_bytes(rail_barriers), 4)?,
            rail_barrier_first_signal: wanted.gin_signals,
            lsa_barrier_buffer: place(lsa_barrier_bytes(lsa, lsa_barriers), 4)?,
            lsa_barriers,
            ..DevComm::default()
        };
        // The GIN fields of these are dropped, as by NCCL.
        for resource in resources {
            resource
                .out_buffer
                .set_unless_null(place(resource.size, resource.align)?);
        }
        let contexts = comm.state.lock().device.gin_contexts;
        let signals = wanted.gin_signals.saturating_add(rail_barriers);
        let shadows = place(contexts * signals as usize * 8, 8)? as usize * BUFFER_UNIT;

        let buffer = memory::allocate(Origin::NcclInternal, comm.context.device, total)
            .ok_or(Error::CUDA)?;
        if buffer != 0 {
            Span::new("a resource buffer", buffer, total).fill(0);
            (devcomm.resource_window, devcomm.resource_window_inlined) =
                window::publish(comm, buffer)?;
            devcomm.gin_signal_shadows = buffer + shadows as u64;
            comm.state
                .lock()
                .device
                .descriptors
                .insert(devcomm.resource_window);
        }
        let device = &mut comm.state.lock().device;
        if device.gin_marked {
            let end = |of: fn(&DevComm) -> i32| {
                device
                    .devcomms
                    .iter()
                    .map(|(other, ..)| of(other))
                    .max()
                    .unwrap_or(0)
            };
            devcomm.gin_signal_base =
                end(|other| other.gin_signal_base.wrapping_add(other.gin_signals));
            devcomm.gin_counter_base =
                end(|other| other.gin_counter_base.wrapping_add(other.gin_counters));
            (
                devcomm.gin_contexts,
                devcomm.gin_signals,
                devcomm.gin_counters,
            ) = (contexts as u8, signals, wanted.gin_counters);
            devcomm.gin_types[..contexts].fill(GIN_PROXY);
            devcomm.gin_handles[..contexts].fill(gin_context(comm.context.device));
        }
        device
            .devcomms
            .push((devcomm, buffer, Live::new("devcomm")));
        Ok(devcomm)
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclDevCommCreate(
    comm: usize,
    wanted: In<Requirements>,
    out: Out<DevComm>,
) -> Status {
    group::call(|group| {
        let comm = group.enter("ncclDevCommCreate", comm)?;
        if !window::has_symmetric_support() {
            return Err(warned!(
                INVALID_USAGE,
                "Communicator does not support symmetric memory!"
            ));
        }
        comm.ensure_ready()?;
        let wanted = wanted.to_vec(1)[0];
        let teams = successors(wanted.teams.get(), |each| each.next.get());
        let request = Request {
            wanted,
            resources: successors(wanted.resources.get(), |each| each.next.get()).collect(),
            multimem_teams: teams
                .filter(|each| each.multimem)
                .map(|each| each.team)
                .collect(),
        };
        group.defer(Phase::DevComm, Some(&comm.abort.clone()), async move {
            request.create(&comm).await.map(|devcomm| out.set(devcomm))
        });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclDevCommDestroy(comm: usize, devcomm: In<DevComm>) -> Status {
    let comm = Comm::entered("ncclDevCommDestroy", comm)?;
    let device = &mut comm.state.lock().device;
    let Some(index) = device
        .devcomms
        .iter()
        .position(|(known, ..)| Some(*known) == devcomm.get())
    else {
        misuse!(
            "ncclDevCommDestroy of a devcomm that was destroyed, changed or made by another comm"
        )
    };
    let (devcomm, buffer, _) = device.devcomms.swap_remove(index);
    device.free_descriptor(devcomm.resource_window);
    memory::free(Origin::NcclInternal, buffer);
    Ok(())
}

/// A GIN proxy context, with the addresses of its counters and signals where NCCL has them. Kernels
/// do not run here, so one for each GPU serves all comms.
fn gin_context(device: usize) -> u64 {
    const POOL_BYTES: usize = 8 << 16;
    static CONTEXTS: parking_lot::Mutex<Vec<(usize, u64)>> = parking_lot::Mutex::new(Vec::new());
    let mut contexts = CONTEXTS.lock();
    if let Some(&(_, known)) = contexts.iter().find(|(of, _)| *of == device) {
        return known;
    }
    let [context, counters, signals] = [48, POOL_BYTES, POOL_BYTES]
        .map(|len| memory::allocate(Origin::NcclInternal, device, len).expect("it is small"));
    let tables = [counters.to_ne_bytes(), signals.to_ne_bytes()].concat();
    memory::Span::new("ncclDevCommCreate", context + 32, tables.len()).write(&tables);
    contexts.push((device, context));
    context
}
