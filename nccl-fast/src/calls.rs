//! The collectives as users call them, and the route that each takes.

use nccl::kernel_rt::{self as rt, Facts, RawLaunch};
use nccl::{Error, OnStream, Op, Result, Source, Target};
use nccl_host::{Call, CallKind};

use crate::choices::{Collective, LARGEST};
use crate::engine::Engine;
use crate::fallback::Widening;
use crate::work::{Operands, Work, digest};
use crate::{Algorithm, Fast};

/// A [`Fast`] and the stream that its calls go on, made by [`Fast::on`].
#[derive(Clone, Copy)]
#[must_use]
pub struct FastOn<'a> {
    pub(crate) fast: &'a Fast,
    pub(crate) place: OnStream<'a>,
    /// Overrides the choices, while they are being made.
    pub(crate) forced: Option<Algorithm>,
}

pub(crate) enum Route<'a> {
    Ours(&'a Engine, Algorithm),
    Widened(&'a Widening),
    Nccl,
}

/// Defines each call on `FastOn`, and on `Fast` for the comm's stream.
macro_rules! calls {
    ($(
        $(#[$doc:meta])*
        pub fn $name:ident[$($generics:tt)*]($on:ident, $($argument:ident: $type:ty),* $(,)?) $body:block
    )*) => {
        impl FastOn<'_> {$(
            $(#[$doc])*
            #[inline]
            #[track_caller]
            pub fn $name<$($generics)*>(&self, $($argument: $type),*) -> Result<()> {
                let $on = self.checked(stringify!($name))?;
                $body
            }
        )*}

        /// # Collectives
        ///
        /// Each queues its work on the comm's stream and returns, as the comm's own do. Sums and
        /// averages of `f32`, `f16` and `bf16` can take this crate's kernels, as can gathers and
        /// all-to-alls of any type wider than a byte. All else goes to NCCL.
        impl Fast {$(
            $(#[$doc])*
            #[inline]
            #[track_caller]
            pub fn $name<$($generics)*>(&self, $($argument: $type),*) -> Result<()> {
                self.on(self.comm().into()).$name($($argument),*)
            }
        )*}
    };
}

calls! {
    /// Combines all ranks' `send` element by element, into every rank's `recv`.
    pub fn all_reduce[S: Source, R: Target<Element = S::Element>](on, send: &S, recv: &mut R, op: Op) {
        let ours = on.attempt(Collective::AllReduce, Some(send), recv, Some(op))?;
        if ours { Ok(()) } else { on.place.all_reduce(send, recv, op) }
    }

    /// An all-reduce whose result replaces its input.
    pub fn all_reduce_in_place[B: Target](on, buffer: &mut B, op: Op) {
        let ours = on.attempt(Collective::AllReduce, None::<&B>, buffer, Some(op))?;
        if ours { Ok(()) } else { on.place.all_reduce_in_place(buffer, op) }
    }

    /// Joins all ranks' `send`, in rank order, in every rank's `recv`, which is `size` times as long.
    pub fn all_gather[S: Source, R: Target<Element = S::Element>](on, send: &S, recv: &mut R) {
        let ours = on.attempt(Collective::AllGather, Some(send), recv, None)?;
        if ours { Ok(()) } else { on.place.all_gather(send, recv) }
    }

    /// Combines all ranks' `send`, which is `size` times as long as `recv`, and gives each rank its part.
    pub fn reduce_scatter[S: Source, R: Target<Element = S::Element>](on, send: &S, recv: &mut R, op: Op) {
        let ours = on.attempt(Collective::ReduceScatter, Some(send), recv, Some(op))?;
        if ours { Ok(()) } else { on.place.reduce_scatter(send, recv, op) }
    }

    /// Divides both buffers into `size` parts, and copies part `j` of rank `i`'s `send` to part `i`
    /// of rank `j`'s `recv`.
    pub fn all_to_all[S: Source, R: Target<Element = S::Element>](on, send: &S, recv: &mut R) {
        let ours = on.attempt(Collective::AllToAll, Some(send), recv, None)?;
        if ours { Ok(()) } else { on.place.all_to_all(send, recv) }
    }

    /// An all-reduce, a residual add and an RMSNorm in one kernel, on rows as long as `weight`:
    ///
    /// ```text
    /// residual += sum of all ranks' send
    /// recv = residual / sqrt(mean(residual²) + epsilon) * weight
    /// ```
    ///
    /// The type is `f32`, `f16` or `bf16`, and a row has at most 512 KiB. The arithmetic is in `f32`;
    /// the sum, the residual and the result are each rounded to the type.
    pub fn all_reduce_rms_norm[S: Source](
        on,
        send: &S,
        residual: &mut impl Target<Element = S::Element>,
        weight: &impl Source<Element = S::Element>,
        recv: &mut impl Target<Element = S::Element>,
        epsilon: f32,
    ) {
        on.fused(send, residual, weight, recv, epsilon)
    }

    /// All-reduces each of `tensors` in place, with one launch for every 200. They have one type and
    /// any lengths. [`Buckets`](crate::Buckets) are faster, if the tensors can live in them.
    pub fn all_reduce_many['t, B: Target + 't](on, tensors: impl IntoIterator<Item = &'t mut B>, op: Op) {
        on.many(tensors.into_iter().collect(), op)
    }
}

impl<'a> FastOn<'a> {
    #[inline]
    pub(crate) fn checked(&self, call: &'static str) -> Result<&Self> {
        if rt::belongs_to(self.place, self.fast.comm()) {
            return Ok(self);
        }
        let reason = "`place` belongs to another comm than this `Fast`".to_owned();
        Err(Error::Invalid { call, reason })
    }

    /// The route of `work`, as if its larger buffer had `bytes`.
    #[inline]
    pub(crate) fn route(
        &self,
        work: &Work,
        bytes: usize,
        in_windows: impl FnOnce() -> bool,
    ) -> Route<'a> {
        let shared = &*self.fast.0;
        let algorithm = self
            .forced
            .or_else(|| shared.choices.pick(work.collective, bytes, in_windows));
        match (shared.engine.as_ref().zip(algorithm), &shared.widening) {
            (Some((engine, algorithm)), _) => Route::Ours(engine, algorithm),
            (_, Some(widening)) if work.collective.sums() && work.dtype.size() == 2 => {
                Route::Widened(widening)
            }
            _ => Route::Nccl,
        }
    }

    /// Queues the collective, unless it is NCCL's.
    #[inline]
    #[track_caller]
    pub(crate) fn attempt(
        &self,
        collective: Collective,
        send: Option<&impl Source>,
        recv: &mut impl Target,
        op: Option<Op>,
    ) -> Result<bool> {
        let (comm, mut operands) = (self.fast.comm(), Operands { send, recv });
        let Some(work) = Work::of(collective, operands.facts(), op, comm.size()) else {
            return Ok(false);
        };
        match self.route(&work, work.bytes(), || operands.lie_in_windows(self.place)) {
            Route::Ours(engine, algorithm) => {
                RawLaunch::with(collective.name(), self.place, |launch| {
                    let job = work.job(operands.lease(launch)?);
                    // SAFETY: `Work` has checked the lengths of what was just leased.
                    unsafe {
                        engine.collective(
                            launch,
                            work.call(),
                            algorithm.for_collective(collective),
                            job,
                        )
                    }
                })?
            }
            Route::Widened(widening) => widening.sum(self.place, comm.rank(), work, operands)?,
            Route::Nccl => return Ok(false),
        }
        Ok(true)
    }

    #[track_caller]
    fn many<B: Target>(&self, mut tensors: Vec<&mut B>, op: Op) -> Result<()> {
        const CALL: &str = "all_reduce_many";
        let all: Vec<Facts> = tensors.iter().map(|tensor| Facts::of(*tensor)).collect();
        let Some(&Facts { dtype, .. }) = all.first() else {
            return self.fast.comm().check();
        };
        if let Some(other) = all.iter().find(|facts| facts.dtype != dtype) {
            return Err(Error::DType {
                call: CALL,
                argument: "tensors",
                expected: dtype,
                actual: other.dtype,
            });
        }
        let len = all
            .iter()
            .fold(0, |len, facts| facts.len.saturating_add(len));
        let whole = Facts { dtype, len };
        let work = Work::of(
            Collective::AllReduce,
            (whole, whole),
            Some(op),
            self.fast.comm().size(),
        );
        match work.map(|work| (work, self.route(&work, work.bytes().min(LARGEST), || false))) {
            Some((work, Route::Ours(engine, _))) => RawLaunch::with(CALL, self.place, |launch| {
                let mut leased = Vec::with_capacity(all.len());
                for (tensor, facts) in tensors.iter_mut().zip(&all) {
                    leased.push([
                        launch.write("tensors", *tensor)?,
                        (facts.len * dtype.size()) as u64,
                    ]);
                }
                let peer = digest(leased.iter().map(|[_, bytes]| *bytes));
                let call = Call {
                    kind: CallKind::FastAllReduceMany,
                    peer,
                    ..work.call()
                };
                // SAFETY: each has just been leased.
                unsafe { engine.list(launch, call, work.arithmetic, &leased) }
            }),
            Some((_, Route::Widened(_))) => {
                RawLaunch::rehearse(CALL, self.place, |launch| {
                    let mut all = tensors.iter_mut();
                    all.try_for_each(|tensor| launch.write("tensors", *tensor).map(drop))
                })?;
                for tensor in tensors {
                    self.all_reduce_in_place(tensor, op)?;
                }
                Ok(())
            }
            _ => nccl::group(|group| {
                let group = group.on(self.place);
                tensors
                    .into_iter()
                    .try_for_each(|tensor| group.all_reduce_in_place(tensor, op))
            }),
        }
    }
}
