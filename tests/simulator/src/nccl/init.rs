//! Unique ids, and making a comm from one.

use super::comm::{COMMS, Comm, Member, Roster};
use super::config::{Config, RawConfig};
use super::group::{self, Group, Phase};
use super::{Error, Status};
use crate::cuda::context::Context;
use crate::cuda::device;
use crate::env;
use crate::ffi::{In, Out};
use crate::net::{Address, Mailbox, Topic, append, detach, rows};
use crate::wait::{self, block_on};
use std::collections::BTreeMap;
use std::sync::Arc;

const ID_MAGIC: u64 = u64::from_ne_bytes(*b"nccl-sim");

#[repr(C)]
#[derive(Clone, Copy)]
struct UniqueId([u8; 128]);

impl UniqueId {
    fn root(&self) -> Address {
        let [magic, process, mailbox] = rows(&self.0)[0];
        require!(
            magic == ID_MAGIC,
            "a unique id did not come from ncclGetUniqueId"
        );
        Address { process, mailbox }
    }
}

/// Collects the ranks and tells each of all the others. Like NCCL's root it serves one init, and
/// leaves the ranks hanging if they disagree. An empty message dismisses it.
async fn serve_as_root(mailbox: &Mailbox) {
    let mut members = BTreeMap::new();
    let mut expected = None;
    while expected != Some(members.len() as u64) {
        let (from, mut member) = mailbox.receive_any().await;
        if member.is_empty() {
            return;
        }
        let [rank, size] = detach(&mut member);
        if *expected.get_or_insert(size) != size || members.insert(rank, (from, member)).is_some() {
            warned!(
                INTERNAL,
                "Bootstrap Root : rank {rank} of {size} does not fit those that came before"
            );
            return;
        }
    }
    let (addresses, table): (Vec<_>, Vec<_>) = members.into_values().unzip();
    let table = table.concat();
    for address in addresses {
        mailbox.send(address, Topic::Join.lane(0), table.clone());
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(out: Out<UniqueId>) -> Status {
    out.set(new_id());
    Ok(())
}

fn new_id() -> UniqueId {
    let mailbox = Mailbox::open();
    let mut id = UniqueId([0; 128]);
    id.0[..24].copy_from_slice(&append(
        Vec::new(),
        &[ID_MAGIC, mailbox.address.process, mailbox.address.mailbox],
    ));
    wait::spawn("sim-root", move || block_on(serve_as_root(&mailbox)));
    id
}

/// The last step of init, split and shrink.
pub async fn assemble(comm: &Comm, members: Vec<Member>) -> Status {
    let mut users = BTreeMap::new();
    if env::nccl_number("NCCL_MULTI_RANK_GPU_ENABLE", 0) == 0 {
        for (rank, member) in members.iter().enumerate() {
            if let Some(other) = users.insert((member.host, member.gpu), rank) {
                return Err(warned!(
                    INVALID_USAGE,
                    "Duplicate GPU detected : rank {other} and rank {rank} both on device {}",
                    member.gpu
                ));
            }
        }
    }
    let addresses: Vec<_> = members.iter().map(|member| member.address).collect();
    let rank = addresses
        .iter()
        .position(|address| *address == comm.mailbox.address)
        .expect("a rank is in its own comm");
    comm.abortable(comm.mailbox.barrier(&addresses, Topic::Barrier.lane(0)))
        .await?;
    comm.roster.get_or_init(|| Roster {
        rank,
        size: members.len(),
        members,
        addresses,
    });
    Ok(())
}

async fn join(comm: &Comm, roots: Vec<Address>, rank: i32, size: i32) -> Status {
    let lane = Topic::Join.lane(0);
    // One root is enough here, so scalable init needs only its first id.
    for &spare in roots[1..]
        .iter()
        .filter(|&&root| rank == 0 && root != roots[0])
    {
        comm.mailbox.send(spare, lane, Vec::new());
    }
    let me = append(Vec::new(), &comm.as_member().to_words());
    comm.mailbox
        .send(roots[0], lane, append(me, &[rank as u64, size as u64]));
    let table = comm.abortable(comm.mailbox.receive(roots[0], lane)).await?;
    assemble(
        comm,
        rows(&table).into_iter().map(Member::from_words).collect(),
    )
    .await
}

struct Request {
    out: Out<usize>,
    size: i32,
    rank: i32,
    ids: Vec<UniqueId>,
    device: usize,
    config: In<RawConfig>,
}

impl Request {
    fn new(
        out: Out<usize>,
        size: i32,
        rank: i32,
        ids: Vec<UniqueId>,
        config: In<RawConfig>,
    ) -> Self {
        Self {
            out,
            size,
            rank,
            ids,
            device: Context::current("ncclCommInitRank").device,
            config,
        }
    }

    fn add_to(self, group: &mut Group) -> Status {
        let Request {
            out,
            size,
            rank,
            ids,
            device,
            config,
        } = self;
        out.set(0);
        if !(0..size).contains(&rank) || !(1..=size as usize).contains(&ids.len()) {
            return Err(warned!(
                INVALID_ARGUMENT,
                "Invalid rank requested : {rank}/{size}, with {} ids",
                ids.len()
            ));
        }
        let handle = Comm::new(device, Config::parse(config)?, Arc::default()).handle;
        let comm = group.enter("ncclCommInitRank", handle)?;
        out.set(handle);
        let roots = ids.iter().map(UniqueId::root).collect();
        group.defer(Phase::Setup, Some(&comm.abort.clone()), async move {
            if comm.config.blocking {
                return join(&comm, roots, rank, size).await;
            }
            comm.status
                .update(|status| *status = Err(Error::IN_PROGRESS));
            wait::spawn("sim-init", move || {
                let result = block_on(join(&comm, roots, rank, size));
                comm.status.update(|status| *status = result);
            });
            Err(Error::IN_PROGRESS)
        });
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRankConfig(
    out: Out<usize>,
    size: i32,
    id: UniqueId,
    rank: i32,
    config: In<RawConfig>,
) -> Status {
    group::call(|group| Request::new(out, size, rank, vec![id], config).add_to(group))
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRankScalable(
    out: Out<usize>,
    size: i32,
    rank: i32,
    id_count: i32,
    ids: In<UniqueId>,
    config: In<RawConfig>,
) -> Status {
    group::call(|group| {
        Request::new(
            out,
            size,
            rank,
            ids.to_vec(id_count.max(0) as usize),
            config,
        )
        .add_to(group)
    })
}

/// Outside a group this form frees the comm when it fails, where the others leave it to be aborted.
#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRank(out: Out<usize>, size: i32, id: UniqueId, rank: i32) -> Status {
    ncclCommInitRankConfig(out, size, id, rank, In::null()).inspect_err(|&error| {
        if let Some(handle @ 1..) = out
            .as_input()
            .get()
            .filter(|_| error != Error::IN_PROGRESS && !group::is_open())
        {
            COMMS.remove(handle).mailbox.close();
            out.set(0);
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitAll(out: Out<usize>, size: i32, list: In<i32>) -> Status {
    device::cuInit(0)?;
    let count = usize::try_from(size)
        .map_err(|_| warned!(INVALID_ARGUMENT, "Invalid device count requested : {size}"))?;
    let devices = if list.address() == 0 {
        (0..size).collect()
    } else {
        list.to_vec(count)
    };
    for (rank, &ordinal) in devices.iter().enumerate() {
        device::physical(ordinal)
            .map_err(|_| warned!(INVALID_ARGUMENT, "Invalid device {ordinal}"))?;
        if devices[..rank].contains(&ordinal)
            && env::nccl_number("NCCL_MULTI_RANK_GPU_ENABLE", 0) == 0
        {
            return Err(warned!(
                INVALID_USAGE,
                "Duplicate GPU detected : device {ordinal} is listed twice"
            ));
        }
    }
    let id = new_id();
    group::call(|group| {
        devices.iter().enumerate().try_for_each(|(rank, &device)| {
            let out = out.at(rank * size_of::<usize>());
            Request {
                out,
                size,
                rank: rank as i32,
                ids: vec![id],
                device: device as usize,
                config: In::null(),
            }
            .add_to(group)
        })
    })
}
