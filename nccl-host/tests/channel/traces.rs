//! Flight records.

use std::{fs, path::Path};

use nccl_host::{Call, Cause, Channel, Options, trace::Trace};

use crate::support::*;

/// Ranks 0 and 2 wait in the second call for rank 1, which made only the first.
fn stall(folder: &Path) -> [Call; 2] {
    let options = Options {
        trace_dir: Some(folder.into()),
        ..Options::default()
    };
    let calls = [all_reduce(1), all_reduce(2)];
    let channels = Channel::in_process(3, &options).unwrap();
    each(&channels, |channel| {
        let mut recorder = channel.recorder();
        recorder.record(&calls[0]);
        wait(channel, &recorder).unwrap();
        if channel.rank() != 1 {
            recorder.record(&calls[1]);
        }
    });
    channels[2].time_out("wait");
    channels.iter().for_each(|channel| drop(failure(channel)));
    calls
}

fn file_of(folder: &Path, rank: usize) -> std::path::PathBuf {
    let mut paths = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    paths
        .find(|path| {
            path.to_str()
                .unwrap()
                .ends_with(&format!("rank{rank}.jsonl"))
        })
        .unwrap()
}

#[test]
fn the_sentence_says_who_was_waited_for_and_where() {
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path().join("new folder");
    let [first, second] = stall(&folder);
    let sentence = Trace::read(&folder).unwrap().sentence();
    assert!(sentence.contains(&format!(
        "{second}: timed out after 600s waiting for rank 1"
    )));
    assert!(
        sentence.ends_with(&format!("the last call of job rank 1 was {first}.")),
        "{sentence}"
    );

    fs::remove_file(file_of(&folder, 1)).unwrap();
    let path = file_of(&folder, 0);
    let whole = fs::read(&path).unwrap();
    for length in 0..whole.len() {
        fs::write(&path, &whole[..length]).unwrap();
        let sentence = Trace::read(&folder).unwrap().sentence();
        assert!(sentence.contains(&second.to_string()), "{sentence}");
        assert!(
            sentence.ends_with("job rank 1 left no record of its calls."),
            "{sentence}"
        );
    }
}

#[test]
fn an_abort_yields_to_a_fault_of_its_own_job_only() {
    let folder = tempfile::tempdir().unwrap();
    stall(folder.path());
    let faults = [0, 1, 2].map(|rank| file_of(folder.path(), rank));
    let options = Options {
        trace_dir: Some(folder.path().into()),
        ..Options::default()
    };
    Channel::in_process(1, &options).unwrap()[0].fail(Cause::Aborted);
    let sentence = || Trace::read(&folder).unwrap().sentence();
    assert!(sentence().contains("timed out"), "{}", sentence());

    // They become those of an earlier job, in the form that names no process.
    for path in faults {
        let text = fs::read_to_string(&path).unwrap();
        let (header, rest) = text.split_once('\n').unwrap();
        let mut header: serde_json::Map<_, _> = serde_json::from_str(header).unwrap();
        header.remove("process").unwrap();
        fs::write(
            path,
            format!("{}\n{rest}", serde_json::Value::Object(header)),
        )
        .unwrap();
    }
    assert!(sentence().contains("aborted it"), "{}", sentence());
    assert_eq!(Trace::read(&folder).unwrap().sentences().len(), 2);
}

#[test]
fn the_timeline_has_every_call_and_the_wait() {
    let folder = tempfile::tempdir().unwrap();
    stall(folder.path());
    let mut json = Vec::new();
    Trace::read(&folder)
        .unwrap()
        .write_perfetto(&mut json)
        .unwrap();
    let timeline: serde_json::Value = serde_json::from_slice(&json).unwrap();
    let events = timeline["traceEvents"].as_array().unwrap();
    let count = |name| events.iter().filter(|event| event["name"] == name).count();
    assert_eq!(
        ["all_reduce", "waiting in all_reduce", "failure"].map(count),
        [5, 2, 3]
    );
}

#[test]
fn a_healthy_job_writes_nothing_and_other_versions_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let options = Options {
        trace_dir: Some(folder.path().into()),
        ..Options::default()
    };
    each(Channel::in_process(2, &options).unwrap(), |channel| {
        exercise(&channel)
    });
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);

    let header = r#"{"format":"nccl-rs flight record","version":2}"#;
    fs::write(folder.path().join("future.jsonl"), header).unwrap();
    let error = Trace::read(&folder).err().unwrap().to_string();
    assert!(
        error.contains("no flight record") && error.contains("version 2"),
        "{error}"
    );
}
