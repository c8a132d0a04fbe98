//! Small things that many tests need.

use std::{
    panic::Location,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use nccl_host::{Call, CallKind, Channel, Error, Failure, Memory, Options, Recorder};

/// Far longer than anything takes, so a test that ends did not end through a timeout.
pub const PATIENCE: Duration = Duration::from_secs(60);
/// Long enough for background comparison to raise any false alarm.
pub const QUIET: Duration = Duration::from_millis(400);
/// One size whose ranks all talk to each other, and one that forms a tree.
pub const SIZES: [usize; 2] = [4, 20];

pub fn named(name: &str) -> Options {
    Options {
        name: name.into(),
        ..Options::default()
    }
}

pub fn limited(millis: u64) -> Options {
    Options {
        timeout: Duration::from_millis(millis),
        ..Options::default()
    }
}

pub fn world(size: usize) -> Vec<Channel> {
    Channel::in_process(size, &Options::default()).unwrap()
}

pub fn recorders(channels: &[Channel]) -> Vec<Recorder> {
    channels.iter().map(Channel::recorder).collect()
}

/// Runs `work` on every item at once.
pub fn each<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    thread::scope(|scope| {
        let threads: Vec<_> = items
            .into_iter()
            .map(|item| scope.spawn(|| work(item)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    })
}

#[track_caller]
pub fn eventually<T>(mut ready: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = ready() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "it never happened");
        thread::sleep((start.elapsed() / 4).min(Duration::from_millis(20)));
    }
}

#[track_caller]
pub fn failure(channel: &Channel) -> Arc<Failure> {
    eventually(|| channel.failure())
}

#[track_caller]
pub fn failure_in<T: std::fmt::Debug>(result: Result<T, Error>) -> Arc<Failure> {
    match result {
        Err(Error::Failed(failure)) => failure,
        other => panic!("expected a failure, got {other:?}"),
    }
}

/// What a comm's `wait` does with the channel.
#[track_caller]
pub fn wait(channel: &Channel, recorder: &Recorder) -> Result<(), Arc<Failure>> {
    let mark = recorder.mark();
    channel.request(&mark);
    eventually(|| {
        channel
            .confirmed(&mark)
            .then_some(Ok(()))
            .or_else(|| channel.failure().map(Err))
    })
}

/// Checks that a channel carries data and confirms calls.
pub fn exercise(channel: &Channel) {
    let parts = channel
        .all_gather("check", &channel.rank().to_le_bytes())
        .unwrap();
    assert_eq!(
        parts,
        (0..channel.size())
            .map(usize::to_le_bytes)
            .collect::<Vec<_>>()
    );
    let mut recorder = channel.recorder();
    recorder.record(&all_reduce(8));
    wait(channel, &recorder).unwrap();
}

#[track_caller]
pub fn all_reduce(count: u64) -> Call {
    let (memory, site) = (Memory::default(), Location::caller());
    Call {
        kind: CallKind::AllReduce,
        count,
        dtype: 7,
        op: 0,
        peer: 0,
        memory,
        site,
    }
}

#[track_caller]
pub fn send(count: u64, peer: usize) -> Call {
    Call {
        kind: CallKind::Send,
        op: u8::MAX,
        peer: peer as u32,
        ..all_reduce(count)
    }
}

#[track_caller]
pub fn recv(count: u64, peer: usize) -> Call {
    Call {
        kind: CallKind::Recv,
        ..send(count, peer)
    }
}
