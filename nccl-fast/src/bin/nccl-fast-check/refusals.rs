//! Bad arguments, which leave the comm usable, and the failures that end it.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use nccl::cudarc::driver::CudaStream;
use nccl::half::f16;
use nccl::{Access, AsDType, Comm, DType, DeviceMemory, Op};
use nccl_fast::{Algorithm, Buckets, Fast, Options};

use crate::{meet, say};

fn refused(result: nccl::Result<impl Debug>, words: &str) -> Result<()> {
    match result {
        Ok(value) => bail!("got {value:?}, not an error with {words:?}"),
        Err(error) => ensure!(error.to_string().contains(words), "{error} lacks {words:?}"),
    }
    Ok(())
}

/// Memory whose owner will not lend it, which is found out only when it is leased.
struct Withheld(usize);

// SAFETY: it is never acquired, so its address is never used.
unsafe impl DeviceMemory for Withheld {
    type Element = f16;

    fn dtype(&self) -> DType {
        DType::F16
    }

    fn address(&self) -> u64 {
        0
    }

    fn len(&self) -> usize {
        8
    }

    fn device(&self) -> usize {
        self.0
    }

    fn acquire(&self, _: &Arc<CudaStream>, _: Access) -> nccl::Result<()> {
        let (call, reason) = ("acquire", "it is withheld".to_owned());
        Err(nccl::Error::Invalid { call, reason })
    }

    fn release(&self, _: &Arc<CudaStream>, _: Access) {}
}

fn a_refused_call_changes_nothing(fast: &Fast) -> Result<()> {
    let comm = fast.comm();
    let (ones, mut recv) = (comm.upload(&[f16::ONE; 8])?, comm.alloc::<f16>(8)?);
    meet(comm)?;
    let mut residual = Withheld(comm.device());
    match fast.all_reduce_rms_norm(&ones, &mut residual, &ones, &mut recv, 0.0) {
        // The cases have said that the norm cannot run here.
        Err(nccl::Error::Unsupported { .. }) => {}
        result => refused(result, "it is withheld")?,
    }
    ensure!(
        comm.download(&recv)? == [f16::ZERO; 8],
        "`recv` was written"
    );
    Ok(meet(comm)?)
}

pub fn run(fast: &Fast) -> Result<()> {
    let comm = fast.comm();
    let (six, mut five) = (comm.alloc::<f32>(6)?, comm.alloc::<f32>(5)?);
    let (mut residual, mut recv) = (comm.alloc::<f32>(6)?, comm.alloc::<f32>(6)?);
    refused(
        fast.all_reduce(&six, &mut five, Op::Sum),
        "`recv` must have 6 elements, but has 5",
    )?;
    refused(fast.all_gather(&six, &mut five), "`recv` must have")?;
    refused(
        fast.all_reduce_rms_norm(&six, &mut five, &six, &mut recv, 0.0),
        "`residual` must have 6 elements",
    )?;
    let mut norm = |weight, epsilon| {
        fast.all_reduce_rms_norm(
            &six,
            &mut residual,
            &six.slice(..weight)?,
            &mut recv,
            epsilon,
        )
    };
    refused(norm(4, 0.0), "must be a multiple of 4, but is 6")?;
    refused(norm(0, 0.0), "`weight` must have from 1 to 131072 elements")?;
    refused(norm(3, f32::NAN), "`epsilon` must be finite")?;
    a_refused_call_changes_nothing(fast)?;
    let mixed = [
        &mut AsDType::new_mut(&mut five, DType::F32)?,
        &mut AsDType::new_mut(&mut recv, DType::F16)?,
    ];
    refused(
        fast.all_reduce_many(mixed, Op::Sum),
        "must have type f32, but has type f16",
    )?;

    refused(
        Fast::with(comm, Options::new().blocks(0)),
        "`blocks` must be from 1 to 64",
    )?;
    if let Some(why) = fast.choices().why_nccl() {
        refused(Fast::with(comm, Options::new().kernels_only(true)), why)?;
    }
    refused(
        Buckets::<f32>::new(fast, &[usize::MAX, 1], Op::Sum),
        "the size of `lens`",
    )?;
    let mut buckets = Buckets::<f32>::new(fast, &[4, 4], Op::Avg)?;
    refused(buckets.ready(2), "`index` must be below 2")?;
    buckets.ready(0)?;
    refused(buckets.ready(0), "has been marked ready")?;
    refused(buckets.tensor_mut(0), "has been marked ready")?;
    comm.wait()?;
    say(comm, "bad arguments: refused")?;
    if comm.size() == 1 {
        return Ok(());
    }

    let is_odd_one = comm.rank() == 1;
    let other = comm.split(Some(0), comm.rank())?.expect("it has a colour");
    refused(
        fast.on((&other).into())
            .all_reduce_in_place(&mut five, Op::Sum),
        "another comm",
    )?;
    refused(
        Fast::with(comm, Options::new().exact_sums(is_odd_one)),
        "the options must be equal",
    )?;
    refused(
        Buckets::<f32>::new(fast, if is_odd_one { &[1, 2] } else { &[2, 1] }, Op::Sum),
        "the tensors must be equal",
    )?;
    meet(comm)?;
    let (launched, words) = match (fast.choices().why_nccl(), is_odd_one) {
        (None, true) => (
            comm.all_reduce_in_place(&mut recv, Op::Sum),
            "called fast all_reduce(6 x f32",
        ),
        (Some(_), true) => (
            fast.all_reduce_in_place(&mut five, Op::Sum),
            "called all_reduce(6 x f32",
        ),
        (None, false) => (
            fast.all_reduce_in_place(&mut recv, Op::Sum),
            "called all_reduce(6 x f32",
        ),
        (Some(_), false) => (
            fast.all_reduce_in_place(&mut recv, Op::Sum),
            "called all_reduce(5 x f32",
        ),
    };
    ends_in_failure(comm, launched, words, "a disagreement: named")
}

/// Rank 1 makes no call, so only their deadline ends the others' kernels.
pub fn absent_rank(comm: &Comm) -> Result<()> {
    let fast = Fast::with(comm, Options::new().algorithm(Algorithm::Lines))?;
    let mut values = comm.alloc::<f32>(1 << 16)?;
    meet(comm)?;
    let launched = match comm.rank() {
        1 => loop {
            std::thread::sleep(Duration::from_millis(10));
            if let failed @ Err(_) = comm.check() {
                break failed;
            }
        },
        // Each of the later calls must end at once.
        _ => (0..10).try_for_each(|_| fast.all_reduce_in_place(&mut values, Op::Sum)),
    };
    ends_in_failure(
        comm,
        launched,
        "for data from rank 1",
        "an absent rank: named",
    )
}

fn ends_in_failure(
    comm: &Comm,
    launched: nccl::Result<()>,
    words: &str,
    verdict: &str,
) -> Result<()> {
    refused(launched.and_then(|()| comm.wait()), words)?;
    // The kernels that waited have ended.
    comm.stream().synchronize()?;
    if comm.rank() == 0 {
        println!("{verdict}");
    }
    Ok(())
}
