//! Making comms from ids and from other comms, and ending them.

use std::time::Duration;

use anyhow::Result;
use nccl::{Cause, Comm, Config, CtaPolicy, Error, Op, UniqueId};

use crate::{refusal, sums_rightly, twin};

crate::cases!(
    an_id_travels_as_bytes_or_with_serde,
    a_split_orders_by_key_and_outlives_its_parent,
    a_split_can_share_resources,
    a_healthy_comm_shrinks,
    a_revoked_comm_shrinks,
    an_abort_frees_a_waiting_thread,
);

/// A comm of the same ranks that is no relative of `comm`, so that its failure stays its own.
pub fn unrelated(comm: &Comm, config: Config) -> Result<Comm> {
    let made = (comm.rank() == 0).then(UniqueId::new).transpose()?;
    let sent = comm.exchange(
        &made
            .as_ref()
            .map(serde_json::to_vec)
            .transpose()?
            .unwrap_or_default(),
    )?;
    let id = UniqueId::from_bytes(&serde_json::from_slice::<UniqueId>(&sent[0])?.to_bytes())?;
    Ok(Comm::from_id(
        &id,
        comm.rank(),
        comm.size(),
        &config.context(comm.context().clone()),
    )?)
}

fn an_id_travels_as_bytes_or_with_serde(comm: &Comm) -> Result<()> {
    let config = Config::new()
        .name("tuned")
        .bootstrap_roots(2)
        .min_ctas(2)
        .cta_policy(CtaPolicy::Efficiency);
    let tuned = unrelated(comm, config.timeout(Duration::from_secs(99)))?;
    assert_eq!((tuned.name(), tuned.timeout().as_secs()), ("tuned", 99));
    assert!(std::sync::Arc::ptr_eq(tuned.context(), comm.context()));
    sums_rightly(&tuned)?;
    Ok(tuned.finalize()?)
}

fn a_split_orders_by_key_and_outlives_its_parent(comm: &Comm) -> Result<()> {
    let (rank, size, parent) = (comm.rank(), comm.size(), twin(comm)?);
    assert!(
        refusal(parent.split_with(Some(0), 0, &Config::new().max_ctas(0)))
            .contains("`max_ctas` must be from 1")
    );
    let color = |rank: usize| (rank != 1).then_some(usize::MAX - rank % 2);
    let child = parent.split(color(rank), size - rank)?;
    drop(parent);
    comm.exchange(&[])?;
    assert_eq!(child.is_some(), rank != 1);
    if let Some(child) = child {
        let mut members = child.alloc::<u64>(child.size())?;
        child.all_gather(&child.upload(&[rank as u64])?, &mut members)?;
        let expected: Vec<_> = (0..size)
            .rev()
            .filter(|&other| color(other) == color(rank))
            .map(|other| other as u64)
            .collect();
        assert_eq!(child.download(&members)?, expected);
        comm.exchange(&[])?;
    } else {
        comm.exchange(&[])?;
    }
    Ok(())
}

fn a_split_can_share_resources(comm: &Comm) -> Result<()> {
    let parent = comm
        .split_with(Some(0), 0, &Config::new().split_share(true))?
        .unwrap();
    let child = twin(&parent)?;
    sums_rightly(&child)?;
    sums_rightly(&parent)?;
    assert!(!child.capabilities()?.gin.is_available());
    comm.exchange(&[])?;
    child.abort();
    assert_eq!(
        parent.check().unwrap_err().failure().unwrap().cause,
        Cause::Aborted
    );
    Ok(())
}

fn a_healthy_comm_shrinks(comm: &Comm) -> Result<()> {
    let whole = twin(comm)?;
    sums_rightly(&whole)?;
    let excluded = &[0, 0][..2 * usize::from(comm.size() > 1)];
    let rest = (!excluded.contains(&comm.rank()))
        .then(|| whole.shrink(excluded))
        .transpose()?;
    if let Some(rest) = &rest {
        assert_eq!(
            (rest.rank(), rest.size()),
            (comm.rank().saturating_sub(1), (comm.size() - 1).max(1))
        );
        sums_rightly(rest)?;
    }
    comm.exchange(&[])?;
    Ok(())
}

/// The last rank never joins a collective; the others give it up and go on.
fn a_revoked_comm_shrinks(comm: &Comm) -> Result<()> {
    let whole = twin(comm)?;
    sums_rightly(&whole)?;
    let absent = (comm.size() > 1).then_some(comm.size() - 1);
    let stays = Some(comm.rank()) != absent;
    let mut values = whole.alloc::<u32>(64)?;
    comm.exchange(&[])?;
    if stays {
        whole.all_reduce_in_place(&mut values, Op::Sum)?;
    }
    comm.exchange(&[])?;
    whole.revoke();
    assert_eq!(
        whole.wait().unwrap_err().failure().unwrap().cause,
        Cause::Revoked
    );
    let rest = stays.then(|| whole.shrink(absent.as_slice())).transpose()?;
    rest.as_ref().map(sums_rightly).transpose()?;
    comm.exchange(&[])?;
    Ok(())
}

fn an_abort_frees_a_waiting_thread(comm: &Comm) -> Result<()> {
    let doomed = twin(comm)?;
    let mut values = doomed.alloc::<u32>(64)?;
    let (sender, heard) = std::sync::mpsc::channel();
    doomed.on_failure(move |failure| sender.send(failure.cause.clone()).unwrap());
    comm.exchange(&[])?;
    std::thread::scope(|scope| {
        // The first collective blocks inside NCCL, connecting to a rank 0 that never calls it.
        let blocked = (comm.rank() > 0).then(|| {
            scope.spawn(|| {
                doomed
                    .all_reduce_in_place(&mut values, Op::Sum)
                    .and_then(|()| doomed.wait())
            })
        });
        std::thread::sleep(Duration::from_millis(100));
        if comm.rank() == 0 {
            doomed.abort();
        }
        if let Some(blocked) = blocked {
            assert!(refusal(blocked.join().unwrap()).contains("rank 0 "));
        }
    });
    assert_eq!(heard.recv()?, Cause::Aborted);
    assert!(matches!(
        doomed.all_reduce_in_place(&mut values, Op::Sum),
        Err(Error::Failed(_))
    ));
    assert!(matches!(doomed.finalize(), Err(Error::Failed(_))));
    comm.exchange(&[])?;
    sums_rightly(comm)
}
