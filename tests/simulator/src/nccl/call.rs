//! One checked call, and the reduction ops that it may name.

use super::arithmetic::{Fold, Type};
use super::comm::Comm;
use super::{Error, Status};
use crate::ffi::{In, Out};
use crate::handles::{self, Live};
use crate::memory::Span;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    AllReduce,
    Reduce,
    ReduceScatter,
    Broadcast,
    AllGather,
    AllToAll,
    Gather,
    Scatter,
    Send,
    Receive,
}

impl Kind {
    pub fn name(self) -> &'static str {
        let names = [
            "ncclAllReduce",
            "ncclReduce",
            "ncclReduceScatter",
            "ncclBroadcast",
            "ncclAllGather",
            "ncclAlltoAll",
            "ncclGather",
            "ncclScatter",
            "ncclSend",
            "ncclRecv",
        ];
        names[self as usize]
    }

    /// How many pieces a rank reads, and how many it writes.
    fn pieces(self, ranks: usize, is_root: bool) -> (usize, usize) {
        let at_root = usize::from(is_root);
        match self {
            Kind::AllReduce => (1, 1),
            Kind::Reduce => (1, at_root),
            Kind::ReduceScatter => (ranks, 1),
            Kind::Broadcast => (at_root, 1),
            Kind::AllGather => (1, ranks),
            Kind::AllToAll => (ranks, ranks),
            Kind::Gather => (1, at_root * ranks),
            Kind::Scatter => (at_root * ranks, 1),
            Kind::Send => (1, 0),
            Kind::Receive => (0, 1),
        }
    }
}

#[derive(Clone)]
pub enum Scalar {
    Host(Vec<u8>),
    Device(Span),
}

impl Scalar {
    pub fn read(&self, device: usize) -> Vec<u8> {
        match self {
            Scalar::Host(bytes) => bytes.clone(),
            Scalar::Device(span) => {
                span.check_on(device);
                span.read()
            }
        }
    }
}

#[derive(Clone)]
pub enum Reduction {
    Plain(Fold),
    SumThenDivide,
    ScaleThenSum(Scalar),
}

pub struct UserOp {
    element: Type,
    scalar: Scalar,
    _live: Live,
}

impl Reduction {
    fn from_code(code: i32, element: Type, comm: &Comm) -> Result<Self, Error> {
        Ok(match code {
            0..4 => Self::Plain([Fold::Sum, Fold::Product, Fold::Max, Fold::Min][code as usize]),
            4 => element
                .reciprocal(comm.roster().size)
                .map_or(Self::SumThenDivide, |scalar| {
                    Self::ScaleThenSum(Scalar::Host(scalar))
                }),
            _ => match comm.state.lock().user_ops.get(&code) {
                Some(op) if op.element == element => Self::ScaleThenSum(op.scalar.clone()),
                Some(op) => {
                    return Err(warned!(
                        INVALID_ARGUMENT,
                        "an op for {:?} is used on {element:?}",
                        op.element
                    ));
                }
                None => {
                    return Err(warned!(
                        INVALID_ARGUMENT,
                        "reduction operation {code} unknown to this communicator"
                    ));
                }
            },
        })
    }
}

/// A call's arguments as C gives them. `root` is also a send's or receive's peer.
pub struct Arguments {
    pub kind: Kind,
    pub input: u64,
    pub output: u64,
    pub count: usize,
    pub element: i32,
    pub op: i32,
    pub root: i32,
}

#[derive(Clone)]
pub struct Call {
    pub kind: Kind,
    /// Empty where this rank does not use the buffer.
    pub input: Span,
    pub output: Span,
    /// The bytes in `count` elements.
    pub piece: usize,
    pub element: Type,
    pub reduction: Reduction,
    pub root: usize,
}

impl Call {
    pub fn new(comm: &Comm, arguments: Arguments) -> Result<Self, Error> {
        let Arguments {
            kind,
            input,
            output,
            count,
            element,
            op,
            root,
        } = arguments;
        let (name, rank, ranks) = (kind.name(), comm.roster().rank, comm.roster().size);
        if root as usize >= ranks {
            return Err(warned!(
                INVALID_ARGUMENT,
                "{name} : invalid root {root} (root should be in the 0..{ranks} range)"
            ));
        }
        let element = Type::from_code(element)?;
        let reduction = Reduction::from_code(op, element, comm)?;
        let piece = count.saturating_mul(element.size());
        let span = |address: u64, pieces: usize| {
            let span = Span::new(name, address, piece.saturating_mul(pieces));
            require!(
                span.len == 0 || address.is_multiple_of(element.size() as u64),
                "{name}: {address:#x} is misaligned for {element:?}"
            );
            // It is checked again when the work runs; here the backtrace shows the caller.
            span.check_on(comm.context.device);
            span
        };
        let (reads, writes) = kind.pieces(ranks, root as usize == rank);
        let (input, output) = (span(input, reads), span(output, writes));
        let in_place = match kind {
            Kind::AllGather | Kind::Gather => input == output.piece(rank, piece),
            Kind::ReduceScatter | Kind::Scatter => output == input.piece(rank, piece),
            Kind::AllToAll => false,
            _ => input == output,
        };
        require!(
            in_place || !input.overlaps(output),
            "{name}: {input:x?} and {output:x?} overlap, and not in NCCL's in-place form"
        );
        Ok(Self {
            kind,
            input,
            output,
            piece,
            element,
            reduction,
            root: root as usize,
        })
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclRedOpCreatePreMulSum(
    out: Out<i32>,
    scalar: In<u8>,
    element: i32,
    residence: i32,
    comm: usize,
) -> Status {
    const ON_HOST: i32 = 1;
    let comm = Comm::entered("ncclRedOpCreatePreMulSum", comm)?;
    comm.ensure_ready()?;
    let element = Type::from_code(element)?;
    let scalar = match residence {
        ON_HOST => Scalar::Host(scalar.to_vec(element.size())),
        _ => Scalar::Device(Span::new(
            "the scalar of a pre-multiplied sum",
            scalar.address(),
            element.size(),
        )),
    };
    let code = (handles::fresh() >> 4) as i32 & i32::MAX;
    comm.state.lock().user_ops.insert(
        code,
        UserOp {
            element,
            scalar,
            _live: Live::new("redop"),
        },
    );
    out.set(code);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn ncclRedOpDestroy(code: i32, comm: usize) -> Status {
    let removed = Comm::entered("ncclRedOpDestroy", comm)?
        .state
        .lock()
        .user_ops
        .remove(&code);
    removed.map(drop).ok_or_else(|| {
        warned!(
            INVALID_ARGUMENT,
            "ncclRedOpDestroy : operator unknown to this communicator."
        )
    })
}
