//! Checking the kernels' results on this machine, before any are trusted.

use std::panic::Location;

use nccl::half::{bf16, f16};
use nccl::kernel_rt::RawLaunch;
use nccl::{Buffer, Comm, DType, Element, Op, Result};

use crate::abi::{Arithmetic, Conversion};
use crate::choices::Collective;
use crate::kernels::Kernels;
use crate::setup::{Verdict, meet};
use crate::work::local_call;
use crate::{Algorithm, Buckets, Fast, FastOn, NEW, fallback};

/// Odd, so that the ranks' parts are misaligned, and long enough for many blocks.
const COUNT: usize = 3 * ROW;
const ROW: usize = 1367;

/// Whether kernels run here at all.
pub fn runs(comm: &Comm, kernels: &Kernels) -> Result<Verdict<()>> {
    let (narrow, mut wide) = (comm.upload(&[bf16::PI])?, comm.alloc::<f32>(1)?);
    RawLaunch::with(NEW, comm.into(), |launch| {
        let conversion = Conversion {
            narrow: launch.read("narrow", &narrow)?,
            wide: launch.write("wide", &mut wide)?,
            stride: 0,
            count: 1,
            parts: 1,
            arithmetic: Arithmetic::of(DType::BF16, Op::Sum, 1).expect("they have that type"),
        };
        // SAFETY: both have that one element.
        unsafe {
            fallback::queue(
                &kernels.widen,
                launch,
                &local_call(Location::caller()),
                &conversion,
            )
        }
    })?;
    let is_right = comm.download(&wide)? == [bf16::PI.to_f32()];
    Ok(is_right
        .then_some(())
        .ok_or_else(|| "a trial gave a wrong result".to_owned()))
}

/// Runs every kernel and algorithm on every type. All ranks call it, and each judges its own results.
pub fn collectives(fast: &Fast) -> Result<Verdict<()>> {
    let verdicts = [
        Trial::new(fast, |value| value, |value| value)?.all()?,
        Trial::new(fast, f16::from_f32, f16::to_f32)?.all()?,
        Trial::new(fast, bf16::from_f32, bf16::to_f32)?.all()?,
    ];
    fast.comm().reclaim()?;
    Ok(verdicts.into_iter().collect())
}

struct Trial<'a, T> {
    fast: &'a Fast,
    narrow: fn(f32) -> T,
    widen: fn(T) -> f32,
    send: Buffer<T>,
    recv: Buffer<T>,
    residual: Buffer<T>,
    /// It changes the data, so that stale data is wrong.
    number: usize,
    verdict: Verdict<()>,
}

impl<'a, T: Element> Trial<'a, T> {
    fn new(fast: &'a Fast, narrow: fn(f32) -> T, widen: fn(T) -> f32) -> Result<Self> {
        let (comm, len) = (fast.comm(), COUNT * fast.comm().size());
        let (send, recv, residual) = (comm.alloc(len)?, comm.alloc(len)?, comm.alloc(COUNT)?);
        Ok(Self {
            fast,
            narrow,
            widen,
            send,
            recv,
            residual,
            number: 0,
            verdict: Ok(()),
        })
    }

    /// Small whole numbers, whose sums are exact in every type.
    fn input(&self, rank: usize, index: usize) -> f32 {
        ((index * (rank + 1) + 7 * rank + self.number) % 29) as f32 - 14.0
    }

    fn sum(&self, index: usize) -> f32 {
        (0..self.fast.comm().size())
            .map(|rank| self.input(rank, index))
            .sum()
    }

    /// Fills `send` with new data, and `residual` with zeros.
    fn begin(&mut self) -> Result<()> {
        let comm = self.fast.comm();
        self.number += 1;
        let mine: Vec<T> = (0..self.send.len())
            .map(|index| (self.narrow)(self.input(comm.rank(), index)))
            .collect();
        comm.stream().memcpy_htod(&mine, &mut self.send)?;
        comm.stream().memset_zeros(&mut self.residual)?;
        meet(comm)
    }

    fn judge(
        &mut self,
        what: &str,
        actual: Vec<T>,
        tolerance: f32,
        expected: impl Fn(&Self, usize) -> f32,
    ) {
        let is_wrong = |(index, &actual): (usize, &T)| {
            let expected = expected(self, index);
            let error = ((self.widen)(actual) - expected).abs();
            error.is_nan() || error > tolerance * expected.abs()
        };
        if self.verdict.is_ok() && actual.iter().enumerate().any(is_wrong) {
            let rank = self.fast.comm().rank();
            self.verdict = Err(format!(
                "this crate's {what} gave rank {rank} a wrong result for {}",
                T::DTYPE
            ));
        }
    }

    fn all(mut self) -> Result<Verdict<()>> {
        for collective in Collective::ALL {
            collective
                .algorithms()
                .try_for_each(|algorithm| self.collective(collective, algorithm))?;
        }
        Algorithm::ALL
            .into_iter()
            .try_for_each(|algorithm| self.fused(algorithm))?;
        self.list()?;
        self.bucket()?;
        meet(self.fast.comm()).map(|()| self.verdict)
    }

    fn on(&self, algorithm: Algorithm) -> FastOn<'a> {
        FastOn {
            forced: Some(algorithm),
            ..self.fast.on(self.fast.comm().into())
        }
    }

    fn collective(&mut self, collective: Collective, algorithm: Algorithm) -> Result<()> {
        self.begin()?;
        let (on, comm) = (self.on(algorithm), self.fast.comm());
        let ((sent, received), own) = (collective.parts(comm.size()), comm.rank() * COUNT);
        let (send, mut recv) = (
            self.send.slice(..COUNT * sent)?,
            self.recv.slice_mut(..COUNT * received)?,
        );
        on.attempt(
            collective,
            Some(&send),
            &mut recv,
            collective.sums().then_some(Op::Sum),
        )?;
        let (what, actual) = (
            format!("{} by {algorithm:?}", collective.name()),
            comm.download(&recv)?,
        );
        self.judge(&what, actual, 0.0, |trial, index| match collective {
            Collective::AllReduce => trial.sum(index),
            Collective::AllGather => trial.input(index / COUNT, index % COUNT),
            Collective::ReduceScatter => trial.sum(own + index),
            Collective::AllToAll => trial.input(index / COUNT, own + index % COUNT),
        });
        Ok(())
    }

    fn fused(&mut self, algorithm: Algorithm) -> Result<()> {
        const EPSILON: f32 = 0.5;
        self.begin()?;
        let (on, comm) = (self.on(algorithm), self.fast.comm());
        let (send, weight, mut recv) = (
            self.send.slice(..COUNT)?,
            self.send.slice(..ROW)?,
            self.recv.slice_mut(..COUNT)?,
        );
        on.all_reduce_rms_norm(&send, &mut self.residual, &weight, &mut recv, EPSILON)?;
        let (what, normed) = (
            format!("all_reduce_rms_norm by {algorithm:?}"),
            comm.download(&recv)?,
        );
        self.judge(&what, comm.download(&self.residual)?, 0.0, Self::sum);
        let sums: Vec<f32> = (0..COUNT).map(|index| self.sum(index)).collect();
        let root = |row: &[f32]| {
            (row.iter().map(|sum| sum * sum).sum::<f32>() / ROW as f32 + EPSILON).sqrt()
        };
        let roots: Vec<f32> = sums.chunks(ROW).map(root).collect();
        self.judge(&what, normed, bf16::EPSILON.to_f32(), |trial, index| {
            sums[index] / roots[index / ROW] * trial.input(comm.rank(), index % ROW)
        });
        Ok(())
    }

    fn list(&mut self) -> Result<()> {
        self.begin()?;
        self.fast.all_reduce_many([&mut self.send], Op::Sum)?;
        self.judge(
            "all_reduce_many",
            self.fast.comm().download(&self.send)?,
            0.0,
            Self::sum,
        );
        Ok(())
    }

    fn bucket(&mut self) -> Result<()> {
        let comm = self.fast.comm();
        let mut buckets = Buckets::<T>::new(self.fast, &[self.send.len()], Op::Sum)?;
        self.begin()?;
        comm.stream()
            .memcpy_dtod(&self.send, &mut buckets.tensor_mut(0)?)?;
        buckets.finish_on(comm.into())?;
        self.judge(
            "buckets",
            comm.download(&buckets.tensor(0)?)?,
            0.0,
            Self::sum,
        );
        Ok(())
    }
}
