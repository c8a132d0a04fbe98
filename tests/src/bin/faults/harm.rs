//! The ways in which a rank does away with itself.

use std::process::{Command, Stdio};
use std::time::Duration;

/// Ends this process with no word to anyone.
pub fn die() -> ! {
    // SAFETY: it takes no pointers.
    unsafe { libc::raise(libc::SIGKILL) };
    unreachable!("SIGKILL cannot be survived")
}

/// Stops this process, all its threads, until someone wakes it.
pub fn stop() {
    // SAFETY: it takes no pointers.
    unsafe { libc::raise(libc::SIGSTOP) };
}

/// Wakes a rank of this job that has stopped itself.
pub fn wake(process: u32) {
    // SAFETY: it takes no pointers.
    assert_eq!(unsafe { libc::kill(process as _, libc::SIGCONT) }, 0);
}

/// Stops this process for a while.
pub fn stop_for(while_: Duration) {
    let mut waker = Command::new("sh")
        .args([
            "-c",
            r#"sleep "$0"; while kill -CONT "$1"; do sleep 0.1; done"#,
        ])
        .args([
            while_.as_secs_f64().to_string(),
            std::process::id().to_string(),
        ])
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    stop();
    waker.kill().unwrap();
    waker.wait().unwrap();
}

/// The process of each rank.
pub fn processes(comm: &nccl::Comm) -> nccl::Result<Vec<u32>> {
    let all = comm.exchange(&std::process::id().to_le_bytes())?;
    Ok(all
        .into_iter()
        .map(|bytes| u32::from_le_bytes(bytes.try_into().unwrap()))
        .collect())
}
