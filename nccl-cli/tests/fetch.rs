//! `nccl fetch`, on small wheels that the tests make.

mod common;

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use common::{Scratch, finish, run, wait_until};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use sha2::{Digest, Sha256};

const LIBRARY: &str = "nvidia/nccl/lib/libnccl.so.2";
const WHEEL: &str = "wheels/nvidia_nccl_cu12-2.28.7-py3-none-manylinux_2_18_aarch64.whl";
const ENTRY: &str = "nccl-2.28.7-cu12-aarch64";

/// Makes a wheel in which each of `files` holds its own name, and returns its hash.
fn make_wheel(scratch: &Scratch, files: &[&str]) -> String {
    fs::create_dir_all(scratch.join("wheels")).unwrap();
    let mut wheel = zip::ZipWriter::new(File::create(scratch.join(WHEEL)).unwrap());
    let metadata = [
        (
            "nvidia_nccl_cu12-2.28.7.dist-info/METADATA",
            "Metadata-Version: 2.1\nName: nvidia-nccl-cu12\nVersion: 2.28.7\n",
        ),
        (
            "nvidia_nccl_cu12-2.28.7.dist-info/WHEEL",
            "Wheel-Version: 1.0\n",
        ),
    ];
    for (name, text) in files.iter().map(|&name| (name, name)).chain(metadata) {
        wheel
            .start_file(name, zip::write::SimpleFileOptions::default())
            .unwrap();
        wheel.write_all(text.as_bytes()).unwrap();
    }
    wheel.finish().unwrap();
    hex::encode(Sha256::digest(fs::read(scratch.join(WHEEL)).unwrap()))
}

fn fetch(scratch: &Scratch, options: &[&str]) -> Command {
    let mut command = scratch.nccl(&[
        "fetch",
        "--target",
        "aarch64-unknown-linux-gnu",
        "--cuda",
        "12",
    ]);
    command.args(options);
    command
}

/// What the cache holds besides locks.
fn entries(scratch: &Scratch) -> Vec<String> {
    let names = fs::read_dir(scratch.join("cache")).into_iter().flatten();
    let names = names.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    names.filter(|name| !name.ends_with(".lock")).collect()
}

#[track_caller]
fn assert_whole(scratch: &Scratch) {
    assert_eq!(entries(scratch), [ENTRY]);
    let library = scratch.join("cache").join(ENTRY).join("lib/libnccl.so.2");
    assert_eq!(fs::read_to_string(library).unwrap(), LIBRARY);
}

#[test]
fn pip_gets_the_wheel_for_another_machine_once() {
    let scratch = Scratch::new();
    let hash = make_wheel(&scratch, &[LIBRARY]);
    let first =
        run(&mut fetch(&scratch, &["--sha256", &hash])).expect(0, &["downloading", "unpacking"]);
    assert_eq!(
        first.stdout.trim_end(),
        scratch.join("cache").join(ENTRY).to_str().unwrap()
    );
    assert_whole(&scratch);
    let second = run(&mut fetch(&scratch, &[])).expect(0, &[]);
    assert_eq!(
        (second.stdout, second.stderr),
        (first.stdout, String::new())
    );
}

#[test]
fn a_local_wheel_needs_no_python_and_goes_to_the_destination() {
    let scratch = Scratch::new();
    let hash = make_wheel(&scratch, &[LIBRARY, "nvidia/nccl/include/nccl.h"]).to_uppercase();
    run(fetch(
        &scratch,
        &["--wheel", WHEEL, "--sha256", &hash, "--dest", "a b/c"],
    )
    .env("PATH", ""))
    .expect(0, &[]);
    let entry = scratch.join("a b/c").join(ENTRY);
    assert!(entry.join("include/nccl.h").is_file());
    assert!(entries(&scratch).is_empty());
    // A site's cache is for other users too, so the entry has the mode of any new folder.
    let mode = |path| fs::metadata(path).unwrap().permissions().mode();
    assert_eq!(mode(entry), mode(scratch.join("wheels")));
}

#[test]
fn a_wheel_that_is_not_the_pinned_one_is_refused() {
    let scratch = Scratch::new();
    let hash = make_wheel(&scratch, &[LIBRARY]);
    for options in [&[][..], &["--wheel", WHEEL]] {
        run(&mut fetch(&scratch, options))
            .expect(1, &["is not nvidia-nccl-cu12 2.28.7 for aarch64", &hash]);
        assert!(entries(&scratch).is_empty());
    }
}

#[test]
fn a_wheel_with_the_wrong_contents_leaves_nothing() {
    for (files, said) in [
        (
            &["nvidia/nccl/include/nccl.h"][..],
            "has no lib/libnccl.so.2",
        ),
        (&[LIBRARY, "../outside"], "leads out"),
        (&[LIBRARY, "nvidia/nccl/../../outside"], "leads out"),
    ] {
        let scratch = Scratch::new();
        let hash = make_wheel(&scratch, files);
        run(&mut fetch(&scratch, &["--wheel", WHEEL, "--sha256", &hash])).expect(1, &[said]);
        assert!(entries(&scratch).is_empty());
    }
}

#[test]
fn concurrent_fetches_unpack_once() {
    let scratch = Scratch::new();
    let hash = make_wheel(&scratch, &[LIBRARY]);
    let children: Vec<_> = (0..4)
        .map(|_| fetch(&scratch, &["--sha256", &hash]).spawn().unwrap())
        .collect();
    let ends = children
        .into_iter()
        .map(|child| finish(child).expect(0, &[]));
    assert_eq!(
        ends.filter(|ended| ended.stderr.contains("unpacking"))
            .count(),
        1
    );
    assert_whole(&scratch);
}

#[test]
fn a_fetch_that_is_cut_off_leaves_no_entry_and_the_next_clears_up() {
    let scratch = Scratch::new();
    let hash = make_wheel(&scratch, &[LIBRARY]);
    // Python takes this module for pip, which then stalls in mid-download.
    let stall = "import os, time\nopen(os.environ['TMPDIR'] + '/half.whl', 'w')\nopen('stalled', 'w')\ntime.sleep(300)";
    fs::create_dir(scratch.join("stalling")).unwrap();
    fs::write(scratch.join("stalling/pip.py"), stall).unwrap();
    let child = fetch(&scratch, &[])
        .env("PYTHONPATH", "stalling")
        .process_group(0)
        .spawn()
        .unwrap();
    wait_until("the download has begun", || {
        scratch.join("stalled").exists()
    });
    killpg(Pid::from_raw(child.id() as i32), Signal::SIGKILL).unwrap();
    finish(child);
    assert!(matches!(&entries(&scratch)[..], [hidden] if hidden.starts_with('.')));

    run(&mut fetch(&scratch, &["--wheel", WHEEL, "--sha256", &hash])).expect(0, &[]);
    assert_whole(&scratch);
}

#[test]
fn an_entry_that_has_lost_its_library_is_fetched_again() {
    let scratch = Scratch::new();
    let hash = make_wheel(&scratch, &[LIBRARY]);
    fs::create_dir_all(scratch.join("cache").join(ENTRY).join("lib")).unwrap();
    run(&mut fetch(&scratch, &["--wheel", WHEEL, "--sha256", &hash])).expect(0, &[]);
    assert_whole(&scratch);
}

#[test]
fn the_wheel_suits_the_driver() {
    for (driver, said) in [
        (12080, "could not download nvidia-nccl-cu12==2.28.7"),
        (14000, "could not download nvidia-nccl-cu13==2.28.7"),
        (11080, "supports only CUDA 11.8"),
    ] {
        run(&mut Scratch::new().with_driver(driver, 1).nccl(&["fetch"])).expect(1, &[said]);
    }
}

#[test]
fn bad_options_are_refused_with_the_choices() {
    let scratch = Scratch::new();
    for (option, code, said) in [
        (
            "--version=2.28.3",
            1,
            "one of 2.28.7, 2.28.9, 2.30.7, 2.32.7",
        ),
        ("--version=latest", 2, "such as 2.28.7"),
        ("--cuda=11", 2, "12 or 13"),
        ("--target=ppc64le", 2, "x86_64 and aarch64"),
        ("--sha256=abc", 2, "64 hexadecimal digits"),
        ("--wheel=absent.whl", 1, "cannot read absent.whl"),
    ] {
        run(&mut scratch.nccl(&["fetch", option])).expect(code, &[said]);
    }
}
