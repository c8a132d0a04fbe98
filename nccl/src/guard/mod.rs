//! Keeping ranks that disagree from overrunning each other's memory.
//!
//! A peer writes straight into registered memory and windows, as many elements as its own call has,
//! and nothing can stop a kernel once it is queued. So such a kernel is queued only if its call is
//! known to match. That need not mean waiting for the peers, because programs repeat themselves:
//!
//! - Ranks whose calls have matched so far make the same `forecast` of the next one.
//! - A rank that makes the foreseen call launches it at once.
//! - A rank that makes another launches nothing that peers write into until that call has matched.
//!   Registered buffers go by their `twin` addresses meanwhile, which NCCL takes for plain memory.
//!   Other calls wait.
//!
//! NCCL also needs both ends of a connection to be registered, or neither. Calls that cannot promise
//! that always go by their twins.
//!
//! Any two kernels that write into each other's memory are thus both foreseen, or both compared.

mod forecast;
mod lanes;
mod twin;

pub(crate) use lanes::{Exposure, Guard};
use twin::Twins;
