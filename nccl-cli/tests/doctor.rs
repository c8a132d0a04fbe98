//! `nccl doctor` on a healthy host, and on hosts with each thing wrong.

mod common;

use std::process::Command;
use std::{env, fs};

use common::{Scratch, run};
use serde_json::Value;

struct Report(Value);

impl Report {
    /// Also checks what holds for every report.
    fn of(command: &mut Command) -> Self {
        let ended = run(command.arg("--json"));
        let report: Value = serde_json::from_str(&ended.stdout).expect(&ended.stderr);
        ended.expect(i32::from(report["ready"] != true), &[]);
        for check in report["checks"].as_array().unwrap() {
            for finding in check["findings"].as_array().unwrap() {
                let is_bad = finding["level"] == "problem" || finding["level"] == "warning";
                assert!(!is_bad || finding["remedy"].is_string(), "{finding}");
            }
        }
        Self(report)
    }

    /// Checks that one finding has this level and says all of `parts`.
    #[track_caller]
    fn has(&self, check: &str, level: &str, parts: &[&str]) -> &Self {
        let mut checks = self.0["checks"].as_array().unwrap().iter();
        let section = checks.find(|section| section["check"] == check).unwrap();
        let fits = |finding: &Value| {
            finding["level"] == level && parts.iter().all(|part| finding.to_string().contains(part))
        };
        assert!(
            section["findings"].as_array().unwrap().iter().any(fits),
            "no {level} with {parts:?} in {:#}",
            self.0
        );
        self
    }

    #[track_caller]
    fn ready(&self, ready: bool) -> &Self {
        assert_eq!(self.0["ready"], ready, "{:#}", self.0);
        self
    }
}

/// With no Python or nvcc, and with the scratch folder as the loader's search path.
fn doctor(scratch: &Scratch) -> Command {
    let mut command = scratch.nccl(&["doctor"]);
    command
        .env("NCCL_SOCKET_IFNAME", "lo")
        .env("VIRTUAL_ENV", scratch.join("none"))
        .env("NVCC", scratch.join("none"))
        .env_remove("CUDA_VISIBLE_DEVICES");
    command
}

/// On the GPU or the simulator, whichever the tests are running on.
fn working_doctor(scratch: &Scratch) -> Command {
    env::var("NCCL_RS_TEST_ON").expect("run this with `cargo xtask test`");
    let mut command = doctor(scratch);
    for name in ["NCCL_RS_LIBRARY", "LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES"] {
        command.envs(env::var_os(name).map(|value| (name, value)));
    }
    command
        .env("NCCL_IB_DISABLE", "1")
        .env("NCCL_RS_TRACE_DIR", scratch.join("trace"))
        .env("NCCL_SIM_DEVICES", "2");
    command
}

fn compile(scratch: &Scratch, file: &str, source: &str) {
    let library = scratch.join(file);
    fs::create_dir_all(library.parent().unwrap()).unwrap();
    fs::write(scratch.join("source.c"), source).unwrap();
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-w", "-o"]).arg(library);
    let status = compiler.arg(scratch.join("source.c")).status();
    assert!(status.unwrap().success());
}

/// A library that states this release of 2.28, and whose functions do nothing.
fn fake_nccl(scratch: &Scratch, folder: &str, patch: u32, more: &str) {
    let mut source = format!(
        "const char* banner = \"NCCL version 2.28.{patch}+cuda12.0\";
         int ncclGetVersion(int* out) {{ *out = 22800 + {patch}; return 0; }}
         {more}\n"
    );
    for name in nccl_sys::Functions::NAMES {
        if *name != "ncclGetVersion" {
            source += &format!("int {name}() {{ return 0; }}\n");
        }
    }
    compile(scratch, &format!("{folder}/libnccl.so.2"), &source);
}

#[test]
fn a_healthy_host_passes_the_self_test() {
    let scratch = Scratch::new();
    Report::of(&mut working_doctor(&scratch))
        .ready(true)
        .has("driver", "ok", &["GPU 0: ", "sm_"])
        .has("library", "ok", &["chose NCCL 2."])
        .has("network", "note", &["127.0.0.1", "no other host"])
        .has("device-api", "ok", &["LSA is available"])
        .has("self-test", "ok", &["4 MiB: right on every rank"]);
    let text = run(&mut working_doctor(&scratch)).expect(0, &[]).stdout;
    for part in ["multimem is", "GIN is", "locked memory", "A job can run"] {
        assert!(text.contains(part), "no {part:?} in {text}");
    }
}

#[test]
fn an_all_reduce_that_does_nothing_fails_the_self_test() {
    let scratch = Scratch::new();
    let mut source = r#"#include <dlfcn.h>
        #include <stdlib.h>
        static void* real;
        __attribute__((constructor)) void start() { real = dlopen(getenv("REAL"), RTLD_NOW); }
        int ncclAllReduce() { return 0; }
        "#
    .to_owned();
    for name in nccl_sys::Functions::NAMES {
        if *name != "ncclAllReduce" {
            source += &format!(
                "static void* find_{name}() {{ return dlsym(real, \"{name}\"); }}
                 int {name}() __attribute__((ifunc(\"find_{name}\")));\n"
            );
        }
    }
    compile(&scratch, "idle.so", &source);
    let mut command = working_doctor(&scratch);
    command
        .env("REAL", nccl_sys::load().unwrap().path())
        .env("NCCL_RS_LIBRARY", scratch.join("idle.so"));
    Report::of(&mut command)
        .ready(false)
        .has("self-test", "problem", &["wrong result: element 0"]);
}

#[test]
fn a_missing_feature_has_its_reason_and_stops_no_job() {
    let scratch = Scratch::new();
    Report::of(working_doctor(&scratch).env("NCCL_GIN_ENABLE", "0"))
        .ready(true)
        .has("device-api", "note", &["GIN is not available: "]);
}

#[test]
fn settings_that_would_stop_a_job_are_problems() {
    let scratch = Scratch::new();
    Report::of(working_doctor(&scratch).env("NCCL_SOCKET_IFNAME", "=absent"))
        .ready(false)
        .has("network", "problem", &["NCCL_SOCKET_IFNAME", "lo 127"]);
    Report::of(working_doctor(&scratch).env("NCCL_RS_TIMEOUT", "soon"))
        .ready(false)
        .has("variables", "problem", &["NCCL_RS_TIMEOUT"]);
    Report::of(working_doctor(&scratch).env("CUDA_VISIBLE_DEVICES", ""))
        .ready(false)
        .has("driver", "problem", &["unset CUDA_VISIBLE_DEVICES"]);
}

#[test]
fn a_bare_host_gets_a_whole_report() {
    let scratch = Scratch::new();
    let mut command = doctor(&scratch);
    // Where a driver is installed, the nearest thing to none.
    command.env("CUDA_VISIBLE_DEVICES", "");
    Report::of(command.env("NCCL_RS_LIBRARY", scratch.join("none")))
        .ready(false)
        .has("driver", "problem", &[])
        .has("library", "problem", &["no such file", "nccl fetch"])
        .has("other-libraries", "note", &["NCCL_HOME: not set"])
        .has("toolchain", "warning", &["does not work"])
        .has("self-test", "note", &["not tried"]);
}

#[test]
fn every_library_is_listed_with_its_verdict() {
    let scratch = Scratch::new().with_driver(13000, 0);
    fake_nccl(&scratch, "old", 3, "");
    let unresolved = "extern int absent; int* needs = &absent;";
    fake_nccl(&scratch, "broken", 7, unresolved);
    fake_nccl(&scratch, "good", 8, "");
    fake_nccl(&scratch, "later", 9, "");
    let folders = ["", "old", "broken", "good", "later"].map(|name| scratch.join(name));
    Report::of(doctor(&scratch).env("LD_LIBRARY_PATH", env::join_paths(folders).unwrap()))
        .has("library", "note", &["2.28.3, older than", "passed over"])
        .has("library", "warning", &["broken/", "does not load"])
        .has("library", "ok", &["chose NCCL 2.28.8", "good/", "first"])
        .has("library", "note", &["later/", "would serve"]);
}

#[test]
fn a_library_that_crashes_is_named_and_its_last_words_keep_no_secret() {
    let scratch = Scratch::new().with_driver(13000, 0);
    let crash = r#"#include <stdio.h>
        #include <stdlib.h>
        __attribute__((constructor)) void crash() {
            fprintf(stderr, "dying with %s", getenv("NCCL_RS_SECRET"));
            abort();
        }"#;
    fake_nccl(&scratch, ".", 7, crash);
    let said = ["crashed while loading", "SIGABRT", "dying with (hidden)"];
    Report::of(doctor(&scratch).env("NCCL_RS_SECRET", "swordfish"))
        .ready(false)
        .has("library", "problem", &said);
}

#[test]
fn a_driver_that_hangs_is_given_up_on() {
    let scratch = Scratch::new();
    let hang = "#include <unistd.h>\nint cuInit() { for (;;) pause(); }";
    compile(&scratch, "libcuda.so", hang);
    Report::of(doctor(&scratch).args(["--timeout", "5"]))
        .ready(false)
        .has("driver", "problem", &["hung while starting the CUDA"]);
}

#[test]
fn misspellings_are_found_from_the_librarys_own_names() {
    let scratch = Scratch::new().with_driver(13000, 0);
    let names = r#"const char* names[] = {"NCCL_DEBUG_SUBSYS", "set by NCCL_BRAND_NEW"};"#;
    fake_nccl(&scratch, ".", 7, names);
    let report = Report::of(doctor(&scratch).envs([
        ("NCCL_BRAND_NEW", "1"),
        ("NCCL_BRNAD_NEW", "1"),
        ("nccl_debug_subsys", "INIT"),
        ("NCCL_OF_A_PLUGIN", "swordfish"),
        ("NCCL_RS_SECRET", "swordfish"),
        ("NCCL_RS_SECERT", "swordfish"),
        ("NCCL_TIMEOUT", "60"),
    ]));
    report
        .has("variables", "ok", &["NCCL_BRAND_NEW=1"])
        .has("variables", "warning", &["BRNAD", "to NCCL_BRAND_NEW"])
        .has("variables", "warning", &["to NCCL_DEBUG_SUBSYS"])
        .has("variables", "warning", &["SECERT", "to NCCL_RS_SECRET"])
        .has(
            "variables",
            "note",
            &["reads NCCL_TIMEOUT", "to NCCL_RS_TIMEOUT"],
        )
        .has("variables", "note", &["NCCL_OF_A_PLUGIN is not read"]);
    assert!(!report.0.to_string().contains("swordfish"));
}

#[test]
fn a_launchers_variables_that_are_left_over_are_pointed_out() {
    let scratch = Scratch::new();
    let torchrun = [("RANK", "1"), ("WORLD_SIZE", "4"), ("MASTER_PORT", "29500")];
    Report::of(working_doctor(&scratch).envs(torchrun))
        .ready(true)
        .has("variables", "note", &["Torchrun", "rank 1 of 4"]);
    Report::of(working_doctor(&scratch).env("NCCL_RS_RANK", "0"))
        .ready(true)
        .has("variables", "warning", &["NCCL_RS_SIZE is not set"]);
}
