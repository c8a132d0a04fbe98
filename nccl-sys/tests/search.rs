//! Which library is loaded, and what the user is told when none is.
#![cfg(target_os = "linux")]

mod common;

use std::fs;
use std::path::Path;
use std::process::Command;

use common::{fake_driver, fake_nccl, isolated};
use nccl_sys::search::{Source, candidates};
use nccl_sys::{LoadError, Rejection, Version, cache, load, load_from, probe_driver};

fn fake_fetched(folder: &Path, version: &str, cuda: u32) {
    let name = cache::nccl_dir_name(version.parse().unwrap(), cuda, std::env::consts::ARCH);
    fake_nccl(&folder.join("cache").join(name).join("lib"), version, &[]);
}

fn preload(path: &str) -> libloading::Library {
    // SAFETY: the fakes have no initialisers.
    unsafe { libloading::Library::new(path) }.unwrap()
}

#[test]
fn places_come_in_the_documented_order() {
    isolated(
        |folder, child| {
            fake_nccl(&folder.join("loaded"), "2.29.1", &[]);
            fake_nccl(&folder.join("home/lib64"), "2.29.2", &[]);
            fake_nccl(&folder.join("site"), "2.29.3", &[]);
            fake_fetched(folder, "2.32.7", 13);
            fake_fetched(folder, "2.28.7", 13);
            let venv = folder.join("venv");
            let made = Command::new("python3")
                .args(["-m", "venv", "--without-pip"])
                .arg(&venv)
                .status();
            assert!(made.unwrap().success());
            let python = fs::read_dir(venv.join("lib"))
                .unwrap()
                .next()
                .unwrap()
                .unwrap()
                .path();
            fake_nccl(&python.join("site-packages/nvidia/nccl/lib"), "2.29.5", &[]);
            child
                .env("NCCL_HOME", folder.join("home"))
                .env("VIRTUAL_ENV", venv)
                .env("NCCL_RS_LIBRARY", " ");
        },
        || {
            let _loaded = preload("loaded/libnccl.so.2");
            let found: Vec<String> = candidates()
                .filter(|place| place.source != Source::System)
                .filter_map(|place| Some(format!("{:?} {}", place.source, place.verdict.ok()??)))
                .collect();
            let expected = "Process 2.29.1, NcclHome 2.29.2, SearchPath 2.29.3, Fetched 2.28.7, Fetched 2.32.7, Python 2.29.5";
            assert_eq!(found.join(", "), expected);
            assert_eq!(load().unwrap().version(), Version::new(2, 29, 1));
        },
    );
}

#[test]
fn an_old_library_is_passed_over_without_being_loaded() {
    isolated(
        |folder, _| {
            fake_nccl(&folder.join("site"), "2.28.3", &["ncclCommRevoke"]);
            fake_fetched(folder, "2.28.7", 13);
        },
        || {
            let library = load().unwrap();
            assert_eq!(
                (library.version(), library.source()),
                (Version::MINIMUM, Source::Fetched)
            );
            let too_old = Err(Rejection::TooOld(Version::new(2, 28, 3)));
            assert!(
                library
                    .passed_over()
                    .iter()
                    .any(|place| place.verdict == too_old)
            );
            assert!(
                !fs::read_to_string("/proc/self/maps")
                    .unwrap()
                    .contains("site/libnccl")
            );
        },
    );
}

#[test]
fn an_old_library_in_the_process_does_not_stand_in_for_a_new_one() {
    isolated(
        |folder, _| {
            fake_nccl(&folder.join("loaded"), "2.27.5", &[]);
            fake_fetched(folder, "2.28.7", 13);
        },
        || {
            let _loaded = preload("loaded/libnccl.so.2");
            assert_eq!(load().unwrap().version(), Version::MINIMUM);
        },
    );
}

#[test]
fn when_none_serves_the_error_lists_each_place_and_the_remedy() {
    isolated(
        |folder, child| {
            fake_driver(&folder.join("driver"), 12080, 0);
            fake_fetched(folder, "2.28.7", 13);
            fs::create_dir(folder.join("site")).unwrap();
            fs::write(folder.join("site/libnccl.so.2"), "cut off").unwrap();
            child.env("NCCL_HOME", "/nowhere");
        },
        || {
            let message = match load() {
                // We cannot hide the system's library from the search.
                Ok(library) => {
                    assert_eq!(library.source(), Source::System);
                    LoadError::NotFound {
                        tried: library.passed_over().to_vec(),
                    }
                    .to_string()
                }
                Err(error) => error.to_string(),
            };
            for part in [
                "this process: none is loaded",
                "NCCL_HOME: /nowhere/lib/libnccl.so.2: no such file",
                "site/libnccl.so.2: it is not a whole shared library",
                "built for CUDA 13, and the driver supports only CUDA 12.8",
                "Python: no nvidia-nccl wheel",
                "Run `nccl fetch`",
            ] {
                assert!(message.contains(part), "no {part:?} in {message}");
            }
        },
    );
}

#[test]
fn a_named_library_that_does_not_serve_is_an_error() {
    isolated(
        |folder, child| {
            fake_nccl(&folder.join("named"), "2.28.7", &["ncclTeamRail"]);
            fake_fetched(folder, "2.28.7", 13);
            child.env("NCCL_RS_LIBRARY", " named/libnccl.so.2 ");
        },
        || {
            let Err(LoadError::Named { why, .. }) = load() else {
                panic!("it was passed over")
            };
            assert_eq!(why, Rejection::MissingSymbol("ncclTeamRail"));
        },
    );
}

#[test]
fn load_from_settles_the_library_for_the_process() {
    isolated(
        |folder, _| {
            fake_nccl(&folder.join("mine/lib"), "2.30.7", &[]);
            fake_nccl(&folder.join("site"), "2.28.7", &[]);
        },
        || {
            assert!(matches!(
                load_from("absent"),
                Err(LoadError::Named {
                    why: Rejection::NoFile,
                    ..
                })
            ));
            let library = load_from("mine").unwrap();
            assert_eq!(library.version().to_string(), "2.30.7");
            assert!(std::ptr::eq(library, load().unwrap()));
            assert!(std::ptr::eq(
                library,
                load_from("site/../mine/lib/libnccl.so.2").unwrap()
            ));
            assert!(matches!(
                load_from("site"),
                Err(LoadError::AlreadyLoaded { .. })
            ));
        },
    );
}

#[test]
fn the_driver_reports_its_version_devices_and_missing_functions() {
    isolated(
        |folder, _| fake_driver(&folder.join("driver"), 12080, 0),
        || {
            let driver = probe_driver().unwrap();
            assert_eq!(
                (driver.version().to_string().as_str(), driver.device_count()),
                ("12.8", 2)
            );
            driver.require(&["cuInit"]).unwrap();
            let error = driver.require(&["cuInit", "cuFromTheFuture"]).unwrap_err();
            assert!(error.to_string().contains("cuFromTheFuture"));
        },
    );
}

#[test]
fn a_driver_with_no_gpu_has_no_devices() {
    isolated(
        |folder, _| fake_driver(&folder.join("driver"), 13000, 100),
        || assert_eq!(probe_driver().unwrap().device_count(), 0),
    );
}

#[test]
fn a_broken_driver_is_an_error() {
    isolated(
        |folder, _| fake_driver(&folder.join("driver"), 13000, 803),
        || {
            assert!(
                probe_driver()
                    .unwrap_err()
                    .to_string()
                    .contains("cuInit gave CUDA_ERROR_FAKE (803)")
            )
        },
    );
}

#[test]
fn a_driver_that_does_not_load_is_an_error() {
    isolated(
        |folder, _| {
            for name in ["libcuda.so", "libcuda.so.1"] {
                fs::write(folder.join("driver").join(name), "cut off").unwrap();
            }
        },
        || assert!(matches!(probe_driver(), Err(LoadError::NoDriver(_)))),
    );
}

#[test]
fn version_codes_follow_both_of_nccls_schemes() {
    for (text, code) in [
        ("2.8.4", 2804),
        ("2.9.6", 20906),
        ("2.28.7", 22807),
        ("3.0.1", 30001),
    ] {
        let version: Version = text.parse().unwrap();
        assert_eq!((version.code(), Version::from_code(code)), (code, version));
    }
    assert!("2.28".parse::<Version>().is_err());
}
