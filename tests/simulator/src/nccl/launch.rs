//! The host's side of a group's calls on one comm: connecting, and putting one kernel on streams.

use super::arithmetic::Type;
use super::call::{Call, Kind, Reduction};
use super::comm::Comm;
use super::kernel::{Collective, Direction, Kernel, Transfer};
use super::{Status, registration};
use crate::cuda;
use crate::cuda::context::Context;
use crate::cuda::queue::{Mark, Stream};
use crate::memory::Span;
use crate::net::Topic;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

type Connection = (Direction, usize);

/// What a comm remembers between launches.
#[derive(Default)]
pub struct LaunchState {
    pub last: Option<Mark>,
    collectives: u64,
    /// Peers that a call has named, whether or not that call's group then connected them.
    seen: BTreeSet<Connection>,
    /// The number of transfers on each connection that was made.
    transfers: BTreeMap<Connection, u64>,
}

pub struct Launch {
    pub comm: Arc<Comm>,
    kernel: Kernel,
    streams: Vec<Arc<Stream>>,
    new_connections: Vec<Connection>,
}

impl Launch {
    pub fn new(comm: Arc<Comm>) -> Self {
        Self {
            comm,
            kernel: Kernel::default(),
            streams: Vec::new(),
            new_connections: Vec::new(),
        }
    }

    pub fn add(&mut self, call: Call, stream: Arc<Stream>) {
        self.refuse_dependence(&call);
        if self.streams.iter().all(|known| known.id != stream.id) {
            self.streams.push(stream);
        }
        let Call {
            input,
            output,
            piece,
            root,
            ..
        } = call;
        let registrations = registration::covering(&self.comm, [input, output]);
        let registered = registrations
            .iter()
            .any(|registration| !registration.is_window);
        let is_covered = |span: Span| registrations.iter().any(|each| each.span.overlaps(span));
        let [direct_input, direct_output] = [input, output].map(is_covered);
        let direct = (direct_input || input.len == 0) && (direct_output || output.len == 0);
        self.kernel.registrations.extend(registrations);
        self.kernel.buffers.push((input, output));
        let (rank, everyone) = (self.comm.roster().rank, 0..self.comm.roster().size);
        let (only_root, everyone_at_root) = (
            root..root + 1,
            if rank == root { everyone.clone() } else { 0..0 },
        );
        // Like NCCL, this makes the three newer collectives out of sends and receives.
        let (receivers, senders) = match call.kind {
            Kind::Send => (only_root, 0..0),
            Kind::Receive => (0..0, only_root),
            Kind::AllToAll => (everyone.clone(), everyone),
            Kind::Gather => (only_root, everyone_at_root),
            Kind::Scatter => (everyone_at_root, only_root),
            _ => {
                return self.kernel.collectives.push(Collective {
                    call,
                    registered,
                    direct,
                    sequence: 0,
                });
            }
        };
        for (direction, peers, buffer, direct) in [
            (Direction::Send, receivers, input, direct_input),
            (Direction::Receive, senders, output, direct_output),
        ] {
            for (index, peer) in peers.enumerate() {
                if self
                    .comm
                    .state
                    .lock()
                    .launches
                    .seen
                    .insert((direction, peer))
                {
                    self.new_connections.push((direction, peer));
                }
                self.kernel.transfers.push(Transfer {
                    direction,
                    peer,
                    span: buffer.piece(index, piece),
                    registered,
                    direct,
                    sequence: 0,
                });
            }
        }
    }

    /// A group's calls run in no set order, so none may use what another writes.
    fn refuse_dependence(&self, call: &Call) {
        let to_self =
            matches!(call.kind, Kind::Send | Kind::Receive) && call.root == self.comm.roster().rank;
        let clash = |a: Span, b: Span| {
            a.overlaps(b) && !(to_self && (a.address, a.len) == (b.address, b.len))
        };
        for &(input, output) in &self.kernel.buffers {
            require!(
                !(clash(call.input, output)
                    || clash(call.output, input)
                    || call.output.overlaps(output)),
                "the buffers of {} and {} overlap in one group",
                input.user,
                call.kind.name()
            );
        }
    }

    /// The first transfer each way with a peer waits on the host for the peer's matching call.
    pub fn connect_peers(&self) -> impl Future<Output = Status> + use<> {
        let (comm, connections) = (self.comm.clone(), self.new_connections.clone());
        let topics = |direction| match direction {
            Direction::Send => (Topic::ConnectSend, Topic::ConnectReceive),
            Direction::Receive => (Topic::ConnectReceive, Topic::ConnectSend),
        };
        async move {
            let roster = comm.roster();
            let remote = connections.iter().filter(|(_, peer)| *peer != roster.rank);
            for &(direction, peer) in remote.clone() {
                comm.mailbox.send(
                    roster.addresses[peer],
                    topics(direction).0.lane(0),
                    Vec::new(),
                );
            }
            for &(direction, peer) in remote {
                comm.abortable(
                    comm.mailbox
                        .receive(roster.addresses[peer], topics(direction).1.lane(0)),
                )
                .await?;
            }
            comm.state
                .lock()
                .launches
                .transfers
                .extend(connections.iter().map(|&connection| (connection, 0)));
            Ok(())
        }
    }

    /// The first collective waits on the host for every rank's.
    pub fn connect_collectives(&self) -> impl Future<Output = Status> + use<> {
        let (comm, wanted) = (self.comm.clone(), !self.kernel.collectives.is_empty());
        async move {
            if wanted && comm.state.lock().launches.collectives == 0 {
                comm.abortable(
                    comm.mailbox
                        .barrier(&comm.roster().addresses, Topic::Connect.lane(0)),
                )
                .await?;
                comm.state.lock().launches.collectives = 1;
            }
            Ok(())
        }
    }

    /// Microseconds, from a fixed latency and bandwidth. NCCL has no figure for transfers.
    pub fn estimate(&self) -> Option<f32> {
        let bytes = self
            .kernel
            .collectives
            .iter()
            .map(|each| each.call.input.len.max(each.call.output.len));
        bytes
            .reduce(usize::saturating_add)
            .map(|bytes| 5.0 + bytes as f32 / 1e4)
    }

    pub fn enqueue(self) -> Status {
        let Launch {
            comm,
            mut kernel,
            streams,
            ..
        } = self;
        let _inside = comm.enter("a launch");
        let to_self = |direction| {
            kernel
                .transfers
                .iter()
                .filter(|each| (each.direction, each.peer) == (direction, comm.roster().rank))
                .count()
        };
        if to_self(Direction::Send) != to_self(Direction::Receive) {
            return Err(warned!(
                INVALID_USAGE,
                "a send to self and its receive must be in one group"
            ));
        }
        let (first, others) = streams.split_first().expect("every call has a stream");
        if !first.is_capturing() {
            return Ok(start(&comm, kernel, first, others)?);
        }
        require!(others.is_empty(), "the simulator captures only one stream");
        // NCCL undoes a graph's hold on them by itself.
        kernel.registrations.clear();
        let owner = InGraph::new(&comm);
        let node = move |stream: &Arc<Stream>| owner.replay(&kernel, stream);
        Ok(first.run_or_capture(Arc::new(node))?)
    }
}

fn start(
    comm: &Arc<Comm>,
    mut kernel: Kernel,
    first: &Arc<Stream>,
    others: &[Arc<Stream>],
) -> cuda::Status {
    let previous = comm.state.lock().launches.number(&mut kernel);
    let joined = others
        .iter()
        .flat_map(|stream| stream.implicit_waits().into_iter().chain([stream.tail()]));
    let owner = comm.clone();
    let mark = first.enqueue_after(joined.chain(previous).collect(), move || kernel.run(&owner))?;
    comm.state.lock().launches.last = Some(mark.clone());
    for stream in others {
        stream.enqueue_after(vec![mark.clone()], || ())?;
    }
    Ok(())
}

/// A graph's hold on a comm, which finalize, destroy and abort wait for.
struct InGraph(Arc<Comm>);

impl InGraph {
    fn new(comm: &Arc<Comm>) -> Self {
        comm.graphs.update(|graphs| *graphs += 1);
        Self(comm.clone())
    }

    fn replay(&self, kernel: &Kernel, stream: &Arc<Stream>) -> cuda::Status {
        start(&self.0, kernel.clone(), stream, &[])
    }
}

impl Drop for InGraph {
    fn drop(&mut self) {
        self.0.graphs.update(|graphs| *graphs -= 1);
    }
}

impl LaunchState {
    /// Numbers the kernel's work, which is how ranks match it, and gives the launch before it.
    fn number(&mut self, kernel: &mut Kernel) -> Option<Mark> {
        kernel
            .collectives
            .sort_by_key(|each| std::cmp::Reverse(each.call.piece));
        for collective in &mut kernel.collectives {
            self.collectives += 1;
            collective.sequence = self.collectives;
        }
        for transfer in &mut kernel.transfers {
            let Some(count) = self.transfers.get_mut(&(transfer.direction, transfer.peer)) else {
                misuse!(
                    "rank {} was first named in a group that failed or was only simulated, so NCCL never connects it",
                    transfer.peer
                )
            };
            *count += 1;
            transfer.sequence = *count;
        }
        self.last.clone()
    }
}

/// A collective of one rank is launched at once, on the current device, and the comm does not track it.
pub fn one_rank(call: Call, stream: &Arc<Stream>) -> Status {
    let Call {
        input,
        output,
        element,
        reduction,
        ..
    } = call;
    let scalar = match reduction {
        Reduction::ScaleThenSum(_) if matches!(element, Type::E4M3 | Type::E5M2) => {
            return Err(super::Error::INVALID_ARGUMENT);
        }
        Reduction::ScaleThenSum(scalar) => Some(scalar),
        _ if input == output => return Ok(()),
        _ => None,
    };
    let (current, device) = (Context::current(input.user).device, stream.context.device);
    require!(
        current == device,
        "{}: wrong device: a comm of one rank on device {device} is used while {current} is current",
        input.user
    );
    stream.enqueue_capturable(move || {
        let mut values = input.read();
        output.check_on(device);
        if let Some(scalar) = &scalar {
            values.truncate(bytes_scaled(input.len, element.size()));
            element.scale(&mut values, &scalar.read(device));
        }
        output.piece(0, values.len()).write(&values);
    })?;
    Ok(())
}

/// 2.28.7 rounds each block's share down before it aligns it, and so can leave a tail unwritten.
fn bytes_scaled(bytes: usize, element_size: usize) -> usize {
    let blocks = bytes.div_ceil(16 << 10).min(32);
    let share = (bytes / element_size / blocks * element_size).next_multiple_of(16);
    bytes.min(blocks * share)
}
