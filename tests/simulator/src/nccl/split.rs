//! Making a comm from another.

use super::comm::{Comm, Member, digest};
use super::config::{Config, RawConfig};
use super::group::{self, Group, Phase};
use super::{Error, Status, init, lifecycle};
use crate::ffi::{In, Out};
use crate::net::{Address, Lane, Topic};
use crate::wait::block_on;
use std::sync::Arc;

const NO_COLOR: i32 = -1;
const SHRINK_ABORT: i32 = 1;

/// Who takes part, and where this rank wants to go.
struct Division {
    ranks: Vec<Address>,
    lane: Lane,
    color: i32,
    key: i32,
    shares_abort_flag: bool,
}

fn new_child(
    group: &mut Group,
    parent: &Comm,
    config: In<RawConfig>,
    shares_abort_flag: bool,
) -> Result<Arc<Comm>, Error> {
    // NCCL links the child before it checks the config, and frees it without unlinking.
    let dangle = |_: &Error| parent.state.lock().child = (!shares_abort_flag).then_some(0);
    let config = if config.address() == 0 {
        parent.config.clone()
    } else {
        Config::parse(config).inspect_err(dangle)?
    };
    let abort = if shares_abort_flag {
        parent.abort.clone()
    } else {
        Arc::default()
    };
    let handle = Comm::new(parent.context.device, config, abort).handle;
    parent.state.lock().child = (!shares_abort_flag).then_some(handle);
    group.enter("making a child", handle)
}

async fn divide(parent: &Comm, child: Option<&Comm>, division: Division) -> Status {
    let Division {
        ranks,
        lane,
        color,
        key,
        ..
    } = division;
    let [process, mailbox, host, gpu] = child.unwrap_or(parent).as_member().to_words();
    let mine = [color as u64, key as u64, process, mailbox, host, gpu];
    let mut rows = parent
        .abortable(parent.mailbox.all_gather(&ranks, lane, mine))
        .await?;
    let Some(child) = child else {
        return Ok(());
    };
    rows.retain(|[their_color, ..]| *their_color as i32 == color);
    rows.sort_by_key(|[_, key, ..]| *key as i32);
    init::assemble(
        child,
        rows.into_iter()
            .map(|[_, _, member @ ..]| Member::from_words(member))
            .collect(),
    )
    .await?;
    parent.state.lock().child = None;
    Ok(())
}

fn add(
    group: &mut Group,
    parent: Arc<Comm>,
    out: Out<usize>,
    config: In<RawConfig>,
    division: Division,
) -> Status {
    parent.ensure_ready()?;
    out.set(0);
    let shares = division.shares_abort_flag && !parent.state.lock().revoked;
    let child = (division.color != NO_COLOR)
        .then(|| new_child(group, &parent, config, shares))
        .transpose()?;
    group.defer(Phase::Setup, Some(&parent.abort.clone()), async move {
        let result = divide(&parent, child.as_deref(), division).await;
        out.set(child.map_or(0, |child| child.handle));
        result
    });
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommSplit(
    comm: usize,
    color: i32,
    key: i32,
    out: Out<usize>,
    config: In<RawConfig>,
) -> Status {
    group::call(|group| {
        let parent = group.enter("ncclCommSplit", comm)?;
        let lane = {
            let mut state = parent.state.lock();
            state.splits += 1;
            Topic::Split.lane(state.splits)
        };
        let (ranks, shares_abort_flag) =
            (parent.roster().addresses.clone(), parent.config.split_share);
        add(
            group,
            parent,
            out,
            config,
            Division {
                ranks,
                lane,
                color,
                key,
                shares_abort_flag,
            },
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommShrink(
    comm: usize,
    list: Out<i32>,
    count: i32,
    out: Out<usize>,
    config: In<RawConfig>,
    flags: i32,
) -> Status {
    group::call(|group| {
        let parent = group.enter("ncclCommShrink", comm)?;
        if flags & SHRINK_ABORT != 0 {
            lifecycle::set_abort_flags(&parent, true);
            block_on(lifecycle::drain(&parent));
            lifecycle::set_abort_flags(&parent, false);
        }
        if list.is_null() || count <= 0 {
            return Err(warned!(
                INVALID_ARGUMENT,
                "ncclCommShrink : no rank is excluded"
            ));
        }
        let mut excluded = list.as_input().to_vec(count as usize);
        excluded.sort_unstable();
        list.set_all(&excluded);
        let roster = parent.roster();
        let is_excluded = |rank: usize| excluded.binary_search(&(rank as i32)).is_ok();
        if is_excluded(roster.rank) {
            return Err(warned!(
                INVALID_ARGUMENT,
                "ncclCommShrink : rank {} excludes itself",
                roster.rank
            ));
        }
        let ranks: Vec<_> = (0..roster.size)
            .filter(|&rank| !is_excluded(rank))
            .map(|rank| roster.addresses[rank])
            .collect();
        require!(
            ranks.len() + excluded.len() == roster.size,
            "ncclCommShrink: {excluded:?} repeats a rank or names one out of range"
        );
        let shares_abort_flag = parent.config.shrink_share && flags & SHRINK_ABORT == 0;
        let lane = Topic::Shrink.lane(digest(&excluded));
        add(
            group,
            parent,
            out,
            config,
            Division {
                ranks,
                lane,
                color: 0,
                key: 0,
                shares_abort_flag,
            },
        )
    })
}
