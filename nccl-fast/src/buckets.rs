//! Tensors that are all-reduced in a few launches, while the later ones are still being computed.

use std::fmt;
use std::ops::Range;

use nccl::kernel_rt::{self as rt, Facts, Mapping, RawLaunch};
use nccl::{Buffer, Element, Error, OnStream, Op, Result, View, ViewMut};
use nccl_host::{Call, CallKind};

use crate::Fast;
use crate::calls::Route;
use crate::choices::{Collective, LARGEST};
use crate::setup::require_equal;
use crate::work::{Work, digest};

const NEW: &str = "Buckets::new";
const USUAL_BUCKET_BYTES: usize = 32 << 20;
/// Each tensor starts as an allocation of its own would.
const TENSOR_ALIGNMENT: usize = 256;

/// Gradients, or any tensors of one type, that are all-reduced in place as they become ready.
///
/// The tensors live here, side by side, in buckets. Once all of a bucket's are [`ready`](Self::ready),
/// one launch reduces it on a side stream, behind the work that wrote them and beside whatever comes next.
///
/// ```no_run
/// # use nccl::{Comm, Op};
/// # use nccl_fast::{Buckets, Fast};
/// # let comm = Comm::from_env()?;
/// # let fast = Fast::new(&comm)?;
/// let mut gradients = Buckets::<f32>::new(&fast, &[1000, 2_048_000, 2048], Op::Avg)?;
/// for index in 0..gradients.len() {
///     // The backward pass would write it.
///     comm.stream().memset_zeros(&mut gradients.tensor_mut(index)?)?;
///     gradients.ready(index)?;
/// }
/// gradients.finish()?;
/// let average = comm.download(&gradients.tensor(0)?)?;
/// # Ok::<(), nccl::Error>(())
/// ```
pub struct Buckets<T> {
    fast: Fast,
    op: Op,
    tensors: Vec<Tensor>,
    buckets: Vec<Bucket<T>>,
    /// How many have been launched in this step. They go in order, which is the same on all ranks.
    launched: usize,
    /// Where the peers have the buckets, if they lie in a window.
    mapping: Option<Mapping>,
}

struct Tensor {
    bucket: usize,
    range: Range<usize>,
    is_ready: bool,
}

struct Bucket<T> {
    memory: Buffer<T>,
    tensors: usize,
    ready: usize,
}

impl<T: Element> Buckets<T> {
    /// Zeroed tensors of these lengths, in buckets of 32 MiB. List them in the order in which they
    /// become ready. All ranks must call it, with equal arguments.
    #[track_caller]
    pub fn new(fast: &Fast, lens: &[usize], op: Op) -> Result<Self> {
        Self::with_bucket_bytes(fast, lens, op, USUAL_BUCKET_BYTES)
    }

    /// Like [`new`](Self::new), where a bucket takes tensors until it has `bucket_bytes`.
    #[track_caller]
    pub fn with_bucket_bytes(
        fast: &Fast,
        lens: &[usize],
        op: Op,
        bucket_bytes: usize,
    ) -> Result<Self> {
        let (comm, lengths) = (fast.comm(), digest(lens.iter().map(|&len| len as u64)));
        let terms = format!(
            "{} tensors of {} whose lengths have digest {lengths:x}, in buckets of {bucket_bytes} bytes",
            lens.len(),
            T::DTYPE
        );
        require_equal(comm, NEW, "the tensors", &terms)?;
        let (tensors, sizes) = lay_out(lens, size_of::<T>(), bucket_bytes)?;
        let len = sizes.iter().sum();
        let (whole, mapping) = match fast.0.engine.is_some() && len > 0 {
            true => {
                rt::mapped_window(comm, len).map(|(window, mapping)| (window, Some(mapping)))?
            }
            false => (comm.alloc(len)?, None),
        };
        let empty = |memory| Bucket {
            memory,
            tensors: 0,
            ready: 0,
        };
        let mut buckets: Vec<_> = whole.split(&sizes)?.into_iter().map(empty).collect();
        for tensor in &tensors {
            buckets[tensor.bucket].tensors += 1;
        }
        Ok(Self {
            fast: fast.clone(),
            op,
            tensors,
            buckets,
            launched: 0,
            mapping,
        })
    }

    /// The number of tensors.
    pub fn len(&self) -> usize {
        self.tensors.len()
    }

    /// Whether there are no tensors.
    pub fn is_empty(&self) -> bool {
        self.tensors.is_empty()
    }

    /// The number of buckets, and so of launches in a step.
    pub fn buckets(&self) -> usize {
        self.buckets.len()
    }

    /// A tensor, to be read. After [`finish`](Self::finish), that is its result, on any stream.
    /// It is refused between `ready` and `finish`.
    pub fn tensor(&self, index: usize) -> Result<View<'_, T>> {
        let (bucket, range) = self.locate("tensor", index)?;
        self.buckets[bucket].memory.slice(range)
    }

    /// A tensor, to be written on any stream. It is refused between `ready` and `finish`.
    pub fn tensor_mut(&mut self, index: usize) -> Result<ViewMut<'_, T>> {
        let (bucket, range) = self.locate("tensor_mut", index)?;
        self.buckets[bucket].memory.slice_mut(range)
    }

    /// Says that all the work that writes a tensor has been queued, and launches each bucket that is
    /// then complete and next in line.
    ///
    /// A launch is a collective: the ranks may mark tensors in different orders only if they make no
    /// other call on the comm until they [`finish`](Self::finish).
    #[track_caller]
    pub fn ready(&mut self, index: usize) -> Result<()> {
        let (bucket, _) = self.locate("ready", index)?;
        self.tensors[index].is_ready = true;
        self.buckets[bucket].ready += 1;
        let fast = self.fast.clone();
        while self
            .buckets
            .get(self.launched)
            .is_some_and(|next| next.ready == next.tensors)
        {
            self.launch_next(fast.side())?;
        }
        Ok(())
    }

    /// Launches the remaining buckets, ready or not, has the comm's stream wait for them all, and
    /// begins the next step. The host does not wait.
    #[track_caller]
    pub fn finish(&mut self) -> Result<()> {
        let fast = self.fast.clone();
        self.finish_on(fast.side())?;
        Ok(fast.comm().stream().join(&fast.0.side)?)
    }

    /// Like [`finish`](Self::finish), but launches on `place` and not on the side stream. With no
    /// call of `ready` before it, a graph can capture this.
    #[track_caller]
    pub fn finish_on(&mut self, place: OnStream<'_>) -> Result<()> {
        self.fast.on(place).checked("finish_on")?;
        while self.launched < self.buckets.len() {
            self.launch_next(place)?;
        }
        self.launched = 0;
        self.tensors
            .iter_mut()
            .for_each(|tensor| tensor.is_ready = false);
        self.buckets.iter_mut().for_each(|bucket| bucket.ready = 0);
        Ok(())
    }

    fn locate(&self, call: &'static str, index: usize) -> Result<(usize, Range<usize>)> {
        let reason = match self.tensors.get(index) {
            Some(tensor) if !tensor.is_ready => return Ok((tensor.bucket, tensor.range.clone())),
            Some(_) => format!("tensor {index} has been marked ready; call `finish` first"),
            None => format!("`index` must be below {}, but is {index}", self.len()),
        };
        Err(Error::Invalid { call, reason })
    }

    #[track_caller]
    fn launch_next(&mut self, place: OnStream<'_>) -> Result<()> {
        let (comm, start) = (self.fast.comm(), self.buckets[0].memory.address());
        let (on, memory) = (self.fast.on(place), &mut self.buckets[self.launched].memory);
        let facts = Facts::of(memory);
        let work = Work::of(
            Collective::AllReduce,
            (facts, facts),
            Some(self.op),
            comm.size(),
        );
        let routed = work.map(|work| (work, on.route(&work, work.bytes().min(LARGEST), || true)));
        match routed.zip(self.mapping) {
            Some(((work, Route::Ours(engine, _)), mapping)) => {
                RawLaunch::with("Buckets", on.place, |launch| {
                    let offset = launch.write("bucket", memory)? - start;
                    let peer = digest([mapping.id.into(), offset]);
                    let call = Call {
                        kind: CallKind::FastAllReduceMany,
                        peer,
                        ..work.call()
                    };
                    // SAFETY: it has just been leased, and `lay_out` has aligned both its ends.
                    unsafe { engine.bucket(launch, call, work.job((0, mapping.first + offset))) }
                })?
            }
            _ => on.all_reduce_in_place(memory, self.op)?,
        }
        self.launched += 1;
        Ok(())
    }
}

/// Each tensor's place, and each bucket's length.
fn lay_out(
    lens: &[usize],
    element_bytes: usize,
    bucket_bytes: usize,
) -> Result<(Vec<Tensor>, Vec<usize>)> {
    let padded =
        |len: usize| (len as u128).next_multiple_of((TENSOR_ALIGNMENT / element_bytes) as u128);
    let bytes = lens
        .iter()
        .map(|&len| padded(len) * element_bytes as u128)
        .sum();
    if bytes > isize::MAX as u128 {
        return Err(Error::Overflow {
            call: NEW,
            argument: "lens",
            bytes,
        });
    }
    let (mut tensors, mut sizes) = (Vec::new(), Vec::<usize>::new());
    for &len in lens {
        if sizes
            .last()
            .is_none_or(|size| size * element_bytes >= bucket_bytes)
        {
            sizes.push(0);
        }
        let bucket = sizes.len() - 1;
        let start = sizes[bucket];
        sizes[bucket] += padded(len) as usize;
        tensors.push(Tensor {
            bucket,
            range: start..start + len,
            is_ready: false,
        });
    }
    Ok((tensors, sizes))
}

impl<T> fmt::Debug for Buckets<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buckets")
            .field("tensors", &self.tensors.len())
            .field("buckets", &self.buckets.len())
            .finish_non_exhaustive()
    }
}
