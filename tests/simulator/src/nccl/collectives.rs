//! The exported collectives, sends and receives.

use super::call::{Arguments, Call, Kind};
use super::{Status, group, launch};
use crate::cuda::context::Context;
use crate::cuda::queue::Stream;

fn enqueue(comm: usize, stream: usize, arguments: Arguments) -> Status {
    let kind = arguments.kind;
    group::call(|group| {
        let comm = group.enter(kind.name(), comm)?;
        if comm.state.lock().revoked {
            return Err(warned!(
                INVALID_USAGE,
                "{}: communicator was revoked",
                kind.name()
            ));
        }
        comm.ensure_ready()?;
        let call = Call::new(&comm, arguments)?;
        // NCCL switches to the comm's device for all but a collective of one rank.
        let unswitched = Context::current_if_any().filter(|_| comm.roster().size == 1);
        let stream = Stream::resolve_in(stream, || unswitched.unwrap_or(comm.context));
        let (on, wanted) = (stream.context.device, comm.context.device);
        require!(
            on == wanted,
            "{}: wrong device: a stream of device {on} is given to a comm of device {wanted}",
            kind.name()
        );
        match kind {
            Kind::Send | Kind::Receive => group.launch_of(&comm).add(call, stream),
            _ if call.piece == 0 => {}
            _ if comm.roster().size == 1 => launch::one_rank(call, &stream)?,
            _ => group.launch_of(&comm).add(call, stream),
        }
        Ok(())
    })
}

/// Exports a function. The arguments that it lacks take the values after the arrow.
macro_rules! export {
    ($name:ident: $kind:ident($($given:ident: $type:ty),*) => $($lacking:ident = $value:expr),*) => {
        #[unsafe(no_mangle)]
        extern "C" fn $name($($given: $type,)* comm: usize, stream: usize) -> Status {
            enqueue(comm, stream, Arguments { kind: Kind::$kind, $($given,)* $($lacking: $value,)* })
        }
    };
}

export!(ncclAllReduce: AllReduce(input: u64, output: u64, count: usize, element: i32, op: i32)
    => root = 0);
export!(ncclReduce: Reduce(input: u64, output: u64, count: usize, element: i32, op: i32, root: i32)
    => );
export!(ncclReduceScatter: ReduceScatter(input: u64, output: u64, count: usize, element: i32, op: i32)
    => root = 0);
export!(ncclBroadcast: Broadcast(input: u64, output: u64, count: usize, element: i32, root: i32)
    => op = 0);
export!(ncclAllGather: AllGather(input: u64, output: u64, count: usize, element: i32)
    => op = 0, root = 0);
export!(ncclAlltoAll: AllToAll(input: u64, output: u64, count: usize, element: i32)
    => op = 0, root = 0);
export!(ncclGather: Gather(input: u64, output: u64, count: usize, element: i32, root: i32)
    => op = 0);
export!(ncclScatter: Scatter(input: u64, output: u64, count: usize, element: i32, root: i32)
    => op = 0);
export!(ncclSend: Send(input: u64, count: usize, element: i32, root: i32)
    => output = 0, op = 0);
export!(ncclRecv: Receive(output: u64, count: usize, element: i32, root: i32)
    => input = 0, op = 0);

#[unsafe(no_mangle)]
extern "C" fn ncclBcast(
    buffer: u64,
    count: usize,
    element: i32,
    root: i32,
    comm: usize,
    stream: usize,
) -> Status {
    ncclBroadcast(buffer, buffer, count, element, root, comm, stream)
}
