//! Failures that ranks report, departures and timeouts.

use std::{
    sync::{Arc, mpsc},
    thread::{self, sleep},
    time::Duration,
};

use nccl_host::{Cause, Channel};

use crate::support::*;

#[test]
fn callbacks_run_once_and_may_use_the_channel() {
    let channels: Vec<_> = world(2).into_iter().map(Arc::new).collect();
    let (sender, calls) = mpsc::channel();
    let listen = |channel: &Arc<Channel>| {
        let (sender, own) = (sender.clone(), channel.clone());
        channel.on_failure(Box::new(move |failure| {
            own.await_failure_known();
            sender.send(own.fail(Cause::Aborted) == *failure).unwrap();
        }));
    };
    channels.iter().for_each(listen);
    channels[0].fail(Cause::Revoked);
    assert_eq!(
        [(); 2].map(|()| calls.recv_timeout(PATIENCE)),
        [Ok(true); 2]
    );
    listen(&channels[1]);
    assert_eq!(calls.try_recv(), Ok(true));
    assert!(calls.recv_timeout(QUIET).is_err());
}

#[test]
fn a_panic_is_reported_in_one_sentence() {
    let mut channels = world(3);
    let call = all_reduce(4);
    let mut recorder = channels[0].recorder();
    recorder.record(&call);
    let doomed = channels.pop().unwrap();
    thread::spawn(move || panic!("rank {} is meant to panic", doomed.rank()))
        .join()
        .unwrap_err();
    let (site, host) = (call.site, channels[0].host(2));
    assert_eq!(
        wait(&channels[0], &recorder).unwrap_err().to_string(),
        format!(
            "comm \"world\" failed in all_reduce(4 x f32, sum) at {site}: \
             rank 2 (job rank 2 on {host}) panicked"
        )
    );
}

#[test]
fn a_rank_that_left_is_an_error_only_for_calls_that_it_did_not_make() {
    for (size, leaver) in [(4, 0), (20, 1), (20, 19)] {
        let mut channels = world(size);
        let mut recorders = recorders(&channels);
        let mut last = recorders.remove(leaver);
        (1..=3).for_each(|count| last.record(&all_reduce(count)));
        drop(channels.remove(leaver));
        for count in 1..=3 {
            recorders
                .iter_mut()
                .for_each(|recorder| recorder.record(&all_reduce(count)));
            channels
                .iter()
                .zip(&recorders)
                .for_each(|(c, recorder)| wait(c, recorder).unwrap());
        }
        sleep(QUIET);
        assert!(channels.iter().all(|channel| channel.failure().is_none()));

        recorders[5 % (size - 1)].record(&all_reduce(4));
        for failure in channels.iter().map(failure) {
            assert_eq!(
                (&failure.cause, failure.ranks()),
                (&Cause::Left, vec![leaver])
            );
        }
    }
}

#[test]
fn a_rank_that_left_is_still_compared() {
    let mut channels = world(2);
    let mut recorders = recorders(&channels);
    recorders[1].record(&send(5, 0));
    channels.pop();
    recorders[0].record(&recv(6, 1));
    let text = wait(&channels[0], &recorders[0]).unwrap_err().to_string();
    assert!(
        text.contains("rank 1 called send(5 x f32, to rank 0)"),
        "{text}"
    );
}

#[test]
fn the_last_two_of_a_large_job_still_find_who_left() {
    let mut channels = world(20);
    channels.retain(|channel| [0, 7].contains(&channel.rank()));
    let mut recorders = recorders(&channels);
    recorders[0].record(&send(1, 7));
    recorders[1].record(&recv(1, 0));
    wait(&channels[1], &recorders[1]).unwrap();
    recorders[0].record(&recv(1, 11));
    for failure in channels.iter().map(failure) {
        assert_eq!((&failure.cause, failure.ranks()), (&Cause::Left, vec![11]));
    }
}

#[test]
fn a_laggard_is_named_though_nobody_waits_but_an_idle_job_goes_on() {
    for (size, laggard) in [(4, 2), (20, 0), (20, 18)] {
        let channels = Channel::in_process(size, &limited(600)).unwrap();
        sleep(Duration::from_millis(1200));
        assert!(channels.iter().all(|channel| channel.failure().is_none()));
        for channel in channels.iter().filter(|channel| channel.rank() != laggard) {
            channel.recorder().record(&all_reduce(1));
        }
        for failure in channels.iter().map(failure) {
            assert!(matches!(failure.cause, Cause::TimedOut { .. }), "{failure}");
            assert_eq!(failure.ranks(), [laggard], "{failure}");
        }
    }
}

#[test]
fn blame_follows_a_pipeline_to_its_head() {
    let channels = world(4);
    for channel in &channels[1..] {
        channel.recorder().record(&recv(1, channel.rank() - 1));
    }
    let failure = channels[3].time_out("wait");
    assert_eq!(failure.ranks(), [0], "{failure}");
    assert!(
        failure
            .operation()
            .unwrap()
            .starts_with("wait for recv(1 x f32, from rank 2)")
    );
}

#[test]
fn a_timeout_with_nobody_behind_blames_nobody() {
    let channels = world(2);
    each(&channels, exercise);
    assert_eq!(channels[0].time_out("wait").ranks(), [0; 0]);
    assert!(
        failure(&channels[1])
            .to_string()
            .contains("every rank answers")
    );
}

#[test]
fn nothing_is_confirmed_once_the_failure_is_known() {
    for size in SIZES {
        let channels = world(size);
        let mark = channels[0].recorder().mark();
        eventually(|| channels[0].confirmed(&mark).then_some(()));
        let start = std::time::Instant::now();
        channels[3].fail(Cause::Aborted);
        channels[3].await_failure_known();
        // On a crowded machine a rank may count as unresponsive, and then it must not confirm.
        let all_know = channels.iter().all(|channel| channel.failure().is_some());
        assert!(all_know || start.elapsed() >= Duration::from_millis(300));
        assert!(!channels[0].confirmed(&mark));
    }
}
