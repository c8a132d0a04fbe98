//! Each call against the host's arithmetic, by whichever route this machine takes.

use anyhow::{Result, ensure};
use fastrand::Rng;
use nccl::cudarc::driver::CudaSlice;
use nccl::half::{bf16, f16};
use nccl::{Comm, Element, Error, Op, Source};
use nccl_fast::{Buckets, Fast};

use crate::plan::any_size;
use crate::{meet, refusals, say};

/// More than one launch takes.
const LONG_LIST: usize = 230;

pub fn run(comm: &Comm, seed: u64) -> Result<()> {
    let fast = Fast::new(comm)?;
    say(
        comm,
        fast.choices()
            .why_nccl()
            .map_or("kernels".to_owned(), |why| format!("NCCL: {why}")),
    )?;
    let mut rng = Rng::with_seed(seed);
    let has_kernels = kernels_run(&fast)?;
    Cases::<f32> {
        fast: &fast,
        narrow: |value| value,
        widen: |value| value,
    }
    .all(&mut rng, has_kernels)?;
    Cases {
        fast: &fast,
        narrow: f16::from_f32,
        widen: f16::to_f32,
    }
    .all(&mut rng, has_kernels)?;
    Cases {
        fast: &fast,
        narrow: bf16::from_f32,
        widen: bf16::to_f32,
    }
    .all(&mut rng, has_kernels)?;
    Cases {
        fast: &fast,
        narrow: |value| value as i64,
        widen: |value| value as f32,
    }
    .all(&mut rng, false)?;
    say(comm, "collectives, lists and buckets: right")?;
    if has_kernels {
        sums_are_made_in_f32(&fast)?;
        say(comm, "norms and sums in f32: right")?;
    }
    refusals::run(&fast)
}

fn kernels_run(fast: &Fast) -> Result<bool> {
    let comm = fast.comm();
    let (one, mut residual, mut recv) = (comm.upload(&[1.0_f32])?, comm.alloc(1)?, comm.alloc(1)?);
    meet(comm)?;
    match fast.all_reduce_rms_norm(&one, &mut residual, &one, &mut recv, 0.0) {
        Err(error @ Error::Unsupported { .. }) => {
            Ok(say(comm, format!("NOT RUN: {error}")).map(|()| false)?)
        }
        launched => Ok(launched
            .and_then(|()| comm.wait())
            .and_then(|()| meet(comm))
            .map(|()| true)?),
    }
}

/// In `bf16`, 256 + 1 is 256. The length takes NCCL's route two steps.
fn sums_are_made_in_f32(fast: &Fast) -> Result<()> {
    let (comm, count) = (fast.comm(), (9 << 20) / fast.comm().size() + 1);
    let pattern =
        [0, 1, 2].map(|index| bf16::from_f32(if index == comm.rank() { 256.0 } else { 1.0 }));
    let mine: Vec<_> = pattern
        .into_iter()
        .cycle()
        .take(count * comm.size())
        .collect();
    let (mut all, mut part) = (comm.upload(&mine)?, comm.alloc(count)?);
    meet(comm)?;
    fast.reduce_scatter(&all, &mut part, Op::Sum)?;
    fast.all_reduce_in_place(&mut all, Op::Sum)?;
    let sums = [0, 1, 2].map(|index| {
        bf16::from_f32((comm.size() + if index < comm.size() { 255 } else { 0 }) as f32)
    });
    for (actual, start) in [
        (comm.download(&all)?, 0),
        (comm.download(&part)?, comm.rank() * count),
    ] {
        let expected = sums.iter().cycle().skip(start % sums.len());
        ensure!(
            actual.iter().zip(expected).all(|(a, b)| a == b),
            "a sum was rounded on the way"
        );
    }
    Ok(meet(comm)?)
}

struct Cases<'a, T> {
    fast: &'a Fast,
    narrow: fn(f32) -> T,
    widen: fn(T) -> f32,
}

/// Small whole numbers, whose sums are exact in every type.
fn input(rank: usize, index: usize) -> f32 {
    ((index * (rank + 2) + 5 * rank) % 31) as f32 - 15.0
}

impl<T: Element> Cases<'_, T> {
    fn all(&self, rng: &mut Rng, has_norm: bool) -> Result<()> {
        for count in [0, 1, any_size(rng, 1000), rng.usize(1000..20_000)] {
            self.collectives(count)?;
        }
        self.list(&Vec::from_iter(
            (0..LONG_LIST).map(|_| any_size(rng, 2000) - 1),
        ))?;
        self.buckets(rng)?;
        for (rows, row_len) in [(0, 8), (1, 4096), (40, 1001), (3, 70_000)] {
            if has_norm {
                self.norm(rows, row_len)?;
            }
        }
        Ok(())
    }

    fn sum(&self, index: usize) -> f32 {
        (0..self.fast.comm().size())
            .map(|rank| input(rank, index))
            .sum()
    }

    fn mine(&self, start: usize, len: usize) -> Vec<T> {
        (start..start + len)
            .map(|index| (self.narrow)(input(self.fast.comm().rank(), index)))
            .collect()
    }

    fn upload(&self, start: usize, len: usize) -> Result<CudaSlice<T>> {
        Ok(self
            .fast
            .comm()
            .stream()
            .clone_htod(&self.mine(start, len))?)
    }

    fn expect(
        &self,
        what: &str,
        memory: &impl Source<Element = T>,
        tolerance: f32,
        expected: impl Fn(usize) -> f32,
    ) -> Result<()> {
        for (index, actual) in self.fast.comm().download(memory)?.into_iter().enumerate() {
            let (actual, expected) = ((self.widen)(actual), expected(index));
            let is_right = (actual - expected).abs() <= tolerance * expected.abs();
            ensure!(
                is_right,
                "element {index} of {what} of {} is {actual}, not {expected}",
                T::DTYPE
            );
        }
        Ok(())
    }

    fn collectives(&self, count: usize) -> Result<()> {
        let (fast, comm) = (self.fast, self.fast.comm());
        let (len, own) = (count * comm.size(), count * comm.rank());
        let send = comm.upload(&self.mine(0, len))?;
        let [mut summed, mut gathered, mut swapped] =
            [comm.alloc(len)?, comm.alloc(len)?, comm.alloc(len)?];
        let (mut part, mut greatest) = (comm.alloc(count)?, comm.upload(&self.mine(0, len))?);
        let side = comm.context().new_stream()?;
        meet(comm)?;
        fast.all_reduce(&send, &mut summed, Op::Sum)?;
        // Ranks that share a GPU may lack the room to run our kernels and NCCL's at once.
        side.join(&comm.stream())?;
        fast.on(comm.on(&side))
            .all_gather(&send.slice(..count)?, &mut gathered)?;
        comm.stream().join(&side)?;
        fast.reduce_scatter(&send, &mut part, Op::Sum)?;
        fast.all_to_all(&send, &mut swapped)?;
        fast.all_reduce_in_place(&mut greatest, Op::Max)?;
        comm.wait().and_then(|()| meet(comm))?;
        self.expect("all_reduce", &summed, 0.0, |index| self.sum(index))?;
        self.expect("all_gather", &gathered, 0.0, |index| {
            input(index / count, index % count)
        })?;
        self.expect("reduce_scatter", &part, 0.0, |index| self.sum(own + index))?;
        self.expect("all_to_all", &swapped, 0.0, |index| {
            input(index / count, own + index % count)
        })?;
        self.expect("a maximum", &greatest, 0.0, |index| {
            (0..comm.size())
                .map(|rank| input(rank, index))
                .fold(f32::MIN, f32::max)
        })
    }

    fn list(&self, lens: &[usize]) -> Result<()> {
        let comm = self.fast.comm();
        let slices = lens
            .iter()
            .enumerate()
            .map(|(start, &len)| self.upload(start, len + 1));
        let mut slices = slices.collect::<Result<Vec<_>>>()?;
        let mut tensors: Vec<_> = slices
            .iter_mut()
            .map(|slice| slice.slice_mut(1..))
            .collect();
        meet(comm)?;
        self.fast.all_reduce_many(&mut tensors, Op::Sum)?;
        comm.wait().and_then(|()| meet(comm))?;
        let mut tensors = tensors.iter().enumerate();
        tensors.try_for_each(|(start, tensor)| {
            self.expect("all_reduce_many", tensor, 0.0, |index| {
                self.sum(start + 1 + index)
            })
        })
    }

    /// Each rank marks the tensors in an order of its own, and leaves one to `finish`.
    fn buckets(&self, rng: &mut Rng) -> Result<()> {
        let (comm, lens) = (self.fast.comm(), [3000, 0, 1, 17, 9001, 64, 2500]);
        let mut buckets = Buckets::<T>::with_bucket_bytes(self.fast, &lens, Op::Sum, 4096)?;
        ensure!(buckets.buckets() == 3, "{buckets:?}");
        for step in 0..2 {
            let mut order: Vec<_> = (0..lens.len()).collect();
            Rng::with_seed(rng.u64(..) ^ comm.rank() as u64).shuffle(&mut order);
            let gradients = comm.upload(&self.mine(step, lens.iter().sum()))?;
            meet(comm)?;
            for &index in &order {
                comm.stream().memcpy_dtod(
                    &gradients.slice(index..index + lens[index])?,
                    &mut buckets.tensor_mut(index)?,
                )?;
                if index != order[2] {
                    buckets.ready(index)?;
                }
            }
            buckets.finish()?;
            comm.wait().and_then(|()| meet(comm))?;
            for index in order {
                self.expect("a bucket", &buckets.tensor(index)?, 0.0, |at| {
                    self.sum(step + index + at)
                })?;
            }
        }
        Ok(())
    }

    fn norm(&self, rows: usize, row_len: usize) -> Result<()> {
        const EPSILON: f32 = 0.25;
        let (comm, len) = (self.fast.comm(), rows * row_len);
        let (send, weight) = (comm.upload(&self.mine(0, len))?, self.upload(3, row_len)?);
        let (mut residual, mut recv) = (comm.upload(&self.mine(7, len))?, comm.alloc(len)?);
        meet(comm)?;
        self.fast
            .all_reduce_rms_norm(&send, &mut residual, &weight, &mut recv, EPSILON)?;
        comm.wait().and_then(|()| meet(comm))?;
        let added: Vec<_> = (0..len)
            .map(|index| self.sum(index) + input(comm.rank(), 7 + index))
            .collect();
        let squares = |row: &[f32]| {
            row.iter()
                .map(|&value| f64::from(value * value))
                .sum::<f64>() as f32
        };
        let roots: Vec<_> = added
            .chunks(row_len)
            .map(|row| (squares(row) / row_len as f32 + EPSILON).sqrt())
            .collect();
        self.expect("the residual", &residual, 0.0, |index| added[index])?;
        self.expect("the norm", &recv, 1.0 / 128.0, |index| {
            added[index] / roots[index / row_len] * input(comm.rank(), 3 + index % row_len)
        })
    }
}
