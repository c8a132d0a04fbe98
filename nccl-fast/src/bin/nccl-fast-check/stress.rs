//! Long runs of calls with no wait between them, each of whose elements is judged on the GPU.

use std::time::Instant;

use anyhow::{Result, ensure};
use fastrand::Rng;
use nccl::cudarc::driver::LaunchConfig;
use nccl::half::{bf16, f16};
use nccl::{AsDType, Buffer, Comm, Element, Grid, OnStream, Requirements, Source, Target};
use nccl_fast::{Algorithm, Buckets, Fast, FastOn, Options};

use crate::plan::{ARENA_BYTES, ARENAS, Call, Collective, Expectation, Plan, any_op, any_size};
use crate::{meet, say};

nccl::include_kernels!(unsafe mod check);

/// The calls in one graph, which all get new data for each replay.
const BATCH: usize = 250;
const REPLAYS_PER_PLAN: usize = 40;
const TENSORS_IN_BUCKETS: usize = 25;
/// `Epsilon` in `check.cu`.
const EPSILON: f32 = 1e-5;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mode {
    Eager,
    Graph,
}

struct Stress<'a> {
    comm: &'a Comm,
    next_seed: check::NextSeed,
    delay: check::Delay,
    fill: check::Fill,
    judge: check::Judge,
    calls: usize,
    seed: u64,
}

/// What a batch uses besides its data.
struct Books {
    /// The seed, and the counts of wrong and of checked elements.
    state: Buffer<u64>,
    expectations: Buffer<u32>,
}

pub fn run(comm: &Comm, seed: u64, calls: u32) -> Result<()> {
    use Collective::*;
    let dev = comm.dev_comm(Requirements::new())?;
    let stress = Stress {
        comm,
        next_seed: check::NextSeed::load(&dev)?,
        delay: check::Delay::load(&dev)?,
        fill: check::Fill::load(&dev)?,
        judge: check::Judge::load(&dev)?,
        calls: calls as usize,
        seed,
    };
    let all = [AllReduce, RmsNorm, AllGather, ReduceScatter, AllToAll, Many];
    for algorithm in Algorithm::ALL {
        let fast = Fast::with(comm, Options::new().algorithm(algorithm))?;
        let is_one_shot = matches!(algorithm, Algorithm::Lines | Algorithm::Bulk);
        for &collective in &all[..if is_one_shot { 5 } else { 2 }] {
            stress.collectives(
                &format!("{collective:?} by {algorithm:?}"),
                &fast,
                &[collective],
            )?;
        }
    }
    let fast = Fast::with(comm, Options::new().kernels_only(true))?;
    stress.collectives("Many", &fast, &[Many])?;
    stress.collectives("All of those, as chosen", &fast, &all)?;
    stress.buckets(&fast)
}

impl Stress<'_> {
    fn collectives(&self, name: &str, fast: &Fast, collectives: &[Collective]) -> Result<()> {
        let comm = self.comm;
        let mut arenas = [
            comm.alloc(ARENA_BYTES)?,
            comm.alloc(ARENA_BYTES)?,
            comm.alloc(ARENA_BYTES)?,
        ];
        self.in_both_modes(name, |rng, mode, replays| {
            let plan = Plan::draw(rng, collectives, BATCH, comm.rank(), comm.size());
            let delays = rng.u64(..) ^ comm.rank() as u64;
            self.repeat(mode, replays, &plan.expectations, |on, books| {
                let mut rng = Rng::with_seed(delays);
                for (index, arena) in arenas.iter_mut().enumerate() {
                    self.fill(on, books, index, &mut arena.slice_mut(..plan.ends[index])?)?;
                }
                for call in &plan.calls {
                    self.maybe_delay(on, books, &mut rng)?;
                    make(fast.on(on), call, &mut arenas)?;
                }
                for (index, arena) in arenas.iter().enumerate() {
                    self.judge(on, books, index, &arena.slice(..plan.ends[index])?)?;
                }
                Ok(())
            })
        })
    }

    fn buckets(&self, fast: &Fast) -> Result<()> {
        self.in_both_modes("Buckets", |rng, mode, replays| match rng.usize(..3) {
            0 => self.buckets_of::<f32>(fast, rng, mode, replays),
            1 => self.buckets_of::<f16>(fast, rng, mode, replays),
            _ => self.buckets_of::<bf16>(fast, rng, mode, replays),
        })
    }

    /// Each tensor is a bucket and an arena of its own.
    fn buckets_of<T: Element>(
        &self,
        fast: &Fast,
        rng: &mut Rng,
        mode: Mode,
        replays: usize,
    ) -> Result<u64> {
        let lens: Vec<_> = (0..TENSORS_IN_BUCKETS)
            .map(|_| any_size(rng, 1 << 20))
            .collect();
        let (op, delays) = (any_op(rng), rng.u64(..) ^ self.comm.rank() as u64);
        let mut buckets = Buckets::<T>::with_bucket_bytes(fast, &lens, op, 1)?;
        let expect = |(index, &len)| Expectation::in_place(T::DTYPE, op, len, (index, 0));
        let expectations: Vec<_> = lens.iter().enumerate().map(expect).collect();
        self.repeat(
            mode,
            replays * BATCH / lens.len(),
            &expectations,
            |on, books| {
                let mut rng = Rng::with_seed(delays);
                for index in 0..lens.len() {
                    self.maybe_delay(on, books, &mut rng)?;
                    self.fill(on, books, index, &mut buckets.tensor_mut(index)?)?;
                    if mode == Mode::Eager {
                        buckets.ready(index)?;
                    }
                }
                buckets.finish_on(on)?;
                (0..lens.len())
                    .try_for_each(|index| self.judge(on, books, index, &buckets.tensor(index)?))
            },
        )
    }

    /// `plan` draws a batch, runs it so many times, and says how many elements it has checked.
    fn in_both_modes(
        &self,
        name: &str,
        mut plan: impl FnMut(&mut Rng, Mode, usize) -> Result<u64>,
    ) -> Result<()> {
        let (mut rng, batches) = (Rng::with_seed(self.seed), self.calls.div_ceil(BATCH));
        for mode in [Mode::Eager, Mode::Graph] {
            let (began, mut checked) = (Instant::now(), 0);
            for done in (0..batches).step_by(REPLAYS_PER_PLAN) {
                let replays = REPLAYS_PER_PLAN.min(batches - done);
                checked += plan(&mut rng, mode, replays)
                    .map_err(|error| error.context(format!("{name}, {mode:?}")))?;
            }
            let (calls, seconds) = (batches * BATCH, began.elapsed().as_secs_f32());
            say(
                self.comm,
                format!(
                    "{name}, {mode:?}: {calls} calls, {checked} elements right on rank 0, {seconds:.1} s"
                ),
            )?;
        }
        Ok(())
    }

    /// Runs `batch` with one seed after another, and says how many elements were right, if all were.
    fn repeat(
        &self,
        mode: Mode,
        times: usize,
        expectations: &[Expectation],
        mut batch: impl FnMut(OnStream<'_>, &mut Books) -> nccl::Result<()>,
    ) -> Result<u64> {
        let comm = self.comm;
        let words: Vec<u32> = expectations.iter().flat_map(Expectation::words).collect();
        let mut books = Books {
            state: comm.upload(&[self.seed, 0, 0])?,
            expectations: comm.upload(&words)?,
        };
        meet(comm)?;
        let mut step = |on: OnStream<'_>, books: &mut Books| {
            self.next_seed
                .launch(Grid::new(1, 1).at(on), &mut books.state)?;
            batch(on, books)
        };
        if mode == Mode::Graph {
            let mut graph = comm.capture(books, step)?;
            (0..times).try_for_each(|_| graph.replay().and_then(|()| comm.wait()))?;
            meet(comm)?;
            books = graph.into_buffers();
        } else {
            (0..times)
                .try_for_each(|_| step(comm.into(), &mut books).and_then(|()| comm.wait()))?;
            meet(comm)?;
        }
        let [_, wrong, checked] = comm.download(&books.state)?[..] else {
            unreachable!("it was made with three");
        };
        let due = times
            * expectations
                .iter()
                .map(|expected| expected.len)
                .sum::<usize>();
        ensure!(wrong == 0, "{wrong} of {checked} elements are wrong");
        ensure!(
            checked == due as u64,
            "{checked} elements were checked, not {due}"
        );
        Ok(checked)
    }

    fn maybe_delay(&self, on: OnStream<'_>, books: &Books, rng: &mut Rng) -> nccl::Result<()> {
        match rng.usize(..4 * self.comm.size()) {
            0 => self
                .delay
                .launch(Grid::new(1, 1).at(on), &books.state, rng.u32(..)),
            _ => Ok(()),
        }
    }

    fn fill(
        &self,
        on: OnStream<'_>,
        books: &Books,
        arena: usize,
        memory: &mut impl Target,
    ) -> nccl::Result<()> {
        self.fill.launch(
            Grid::new(64, 512).at(on),
            &books.state,
            arena as u32,
            memory,
        )
    }

    fn judge(
        &self,
        on: OnStream<'_>,
        books: &mut Books,
        arena: usize,
        memory: &impl Source,
    ) -> nccl::Result<()> {
        let config = LaunchConfig {
            grid_dim: (
                16,
                (books.expectations.len() / Expectation::WORDS) as u32,
                1,
            ),
            block_dim: (256, 1, 1),
            shared_mem_bytes: 0,
        };
        self.judge.launch(
            Grid::from(config).at(on),
            &mut books.state,
            &books.expectations,
            arena as u32,
            memory,
        )
    }
}

fn make(
    on: FastOn<'_>,
    call: &Call,
    [inputs, outputs, residuals]: &mut [Buffer<u8>; ARENAS],
) -> nccl::Result<()> {
    let (&Call { dtype, op, .. }, [input, output, residual]) = (call, call.ranges.clone());
    let (mut recv, mut residual) = (outputs.slice_mut(output)?, residuals.slice_mut(residual)?);
    let (mut recv, mut residual) = (
        AsDType::new_mut(&mut recv, dtype)?,
        AsDType::new_mut(&mut residual, dtype)?,
    );
    if call.collective == Collective::Many {
        let mut first = inputs.slice_mut(input)?;
        return on.all_reduce_many(
            [
                &mut AsDType::new_mut(&mut first, dtype)?,
                &mut recv,
                &mut residual,
            ],
            op,
        );
    }
    let (send, weight) = (
        inputs.slice(input.clone())?,
        inputs.slice(..call.row_len * dtype.size())?,
    );
    let (send, weight) = (AsDType::new(&send, dtype)?, AsDType::new(&weight, dtype)?);
    match call.collective {
        Collective::AllGather => on.all_gather(&send, &mut recv),
        Collective::ReduceScatter => on.reduce_scatter(&send, &mut recv, op),
        Collective::AllToAll => on.all_to_all(&send, &mut recv),
        Collective::RmsNorm => {
            on.all_reduce_rms_norm(&send, &mut residual, &weight, &mut recv, EPSILON)
        }
        _ if input.is_empty() => on.all_reduce_in_place(&mut recv, op),
        _ => on.all_reduce(&send, &mut recv, op),
    }
}
