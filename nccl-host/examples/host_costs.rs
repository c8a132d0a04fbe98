//! Measures what the host channel costs: `cargo run --release -p nccl-host --example host_costs`.

use std::{
    hint::black_box,
    panic::Location,
    thread,
    time::{Duration, Instant},
};

use nccl_host::{Call, CallKind, Channel, Error, Memory, Options};

fn all_reduce() -> Call {
    let (memory, site) = (Memory::default(), Location::caller());
    Call {
        kind: CallKind::AllReduce,
        count: 256,
        dtype: 7,
        op: 0,
        peer: 0,
        memory,
        site,
    }
}

fn median(mut samples: Vec<Duration>) -> Duration {
    samples.sort();
    samples[samples.len() / 2]
}

/// The time for one `record`, in bursts of `burst` after which the ring is left to empty.
fn record(burst: u32) -> Result<Duration, Error> {
    let channels = Channel::in_process(1, &Options::default())?;
    let (mut recorder, call) = (channels[0].recorder(), all_reduce());
    let time = |_| {
        let start = Instant::now();
        (0..burst).for_each(|_| recorder.record(black_box(&call)));
        let elapsed = start.elapsed();
        channels[0].request(&recorder.mark());
        elapsed / burst
    };
    Ok(median((0..21).map(time).collect()))
}

/// The time from `request` to `confirmed`, with peers that have made the call and do not wait.
fn confirm(size: usize) -> Result<Duration, Error> {
    let channels = Channel::in_process(size, &Options::default())?;
    let mut recorders: Vec<_> = channels.iter().map(Channel::recorder).collect();
    let time = |_| {
        recorders
            .iter_mut()
            .for_each(|recorder| recorder.record(&all_reduce()));
        let (start, mark) = (Instant::now(), recorders[0].mark());
        channels[0].request(&mark);
        while !channels[0].confirmed(&mark) {
            thread::yield_now();
        }
        start.elapsed()
    };
    Ok(median((0..2000).map(time).collect()))
}

/// The share of a core that one idle rank uses.
fn idle() -> Result<f64, Box<dyn std::error::Error>> {
    let (size, span) = (4, Duration::from_secs(3));
    let _channels = Channel::in_process(size, &Options::default())?;
    let busy_nanos = || -> Result<f64, Box<dyn std::error::Error>> {
        let mut total = 0.0;
        for task in std::fs::read_dir("/proc/self/task")? {
            let statistics = std::fs::read_to_string(task?.path().join("schedstat"))?;
            total += statistics
                .split(' ')
                .next()
                .unwrap_or_default()
                .parse::<f64>()?;
        }
        Ok(total)
    };
    let before = busy_nanos()?;
    thread::sleep(span);
    Ok((busy_nanos()? - before) / span.as_nanos() as f64 / size as f64)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("record: {:?}", record(2000)?);
    println!("record, emptying the ring itself: {:?}", record(200_000)?);
    for size in [2, 4, 16] {
        println!("request to confirmed, {size} ranks: {:.1?}", confirm(size)?);
    }
    println!("idle: {:.3}% of a core", 100.0 * idle()?);
    Ok(())
}
