//! The suite and the examples, at each number of ranks.

use nccl_tests::jobs::{
    bounded, fits_in_one_process, nccl_run, on_simulator, prints_the_sum, program,
    share_gpu_in_process, succeeds,
};

#[test]
fn the_suite_passes_on_one_to_four_processes() {
    for ranks in 1..=4 {
        let stdout = succeeds(&mut nccl_run(ranks, &[], "suite"));
        assert!(
            stdout.contains(&format!("cases passed on {ranks} ranks")),
            "{stdout}"
        );
    }
}

#[test]
fn the_suite_passes_on_the_threads_of_one_process() {
    for ranks in ["2", "4"]
        .into_iter()
        .filter(|ranks| fits_in_one_process(ranks.parse().unwrap()))
    {
        let stdout = succeeds(share_gpu_in_process(
            bounded(program("suite")).args(["--threads", ranks]),
        ));
        assert!(
            stdout.contains(&format!("cases passed on {ranks} ranks")),
            "{stdout}"
        );
    }
}

#[test]
fn collectives_match_the_model_on_seven_ranks() {
    assert!(
        succeeds(nccl_run(7, &[], "suite").arg("seeded")).contains("1 cases passed on 7 ranks")
    );
}

#[test]
fn devcomms_get_gin_where_ranks_share_a_gpu() {
    let mut job = nccl_run(2, &[], "suite");
    let stdout = succeeds(
        job.arg("symmetric")
            .envs([("CUDA_VISIBLE_DEVICES", "0"), ("NCCL_SIM_GIN", "1")]),
    );
    let has_plugin = on_simulator() || nccl::version().unwrap() < nccl::Version::new(2, 29, 0);
    assert_eq!(stdout.contains("gin: Available"), has_plugin, "{stdout}");
}

#[test]
fn a_comm_without_symmetric_memory_says_so() {
    let stdout = succeeds(
        nccl_run(2, &[], "suite")
            .arg("without_windows")
            .env("NCCL_WIN_ENABLE", "0"),
    );
    assert!(stdout.contains("lsa: Missing"), "{stdout}");
}

#[test]
fn asking_for_non_blocking_comms_changes_no_result() {
    prints_the_sum(
        nccl_run(2, &[], "all_reduce").env("NCCL_COMM_BLOCKING", "0"),
        2,
    );
}

#[test]
fn the_examples_check_their_own_results() {
    for ranks in [1, 3] {
        prints_the_sum(&mut nccl_run(ranks, &[], "all_reduce"), ranks);
        assert_eq!(
            succeeds(&mut nccl_run(ranks, &[], "pipeline"))
                .matches("micro-batches done")
                .count(),
            ranks
        );
        assert_eq!(
            succeeds(&mut nccl_run(ranks, &[], "fsdp"))
                .matches("are right")
                .count(),
            ranks
        );
    }
    prints_the_sum(
        &mut bounded(program("single_process")),
        nccl::device_count().unwrap(),
    );
    for ranks in [2, 4]
        .into_iter()
        .filter(|&ranks| fits_in_one_process(ranks))
    {
        prints_the_sum(
            share_gpu_in_process(bounded(program("single_process")).arg(ranks.to_string())),
            ranks,
        );
    }
}
