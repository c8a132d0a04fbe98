//! What a build script would compile kernels with. A job needs none of it.

use std::ffi::OsString;

use anyhow::{Result, ensure};
use nccl_device::nvcc::Nvcc;
use nccl_device::{Error, cargo, headers};

use super::child::{doing, found};
use super::report::Finding;

const FETCH: &str = "run `nccl fetch --nvcc`";

pub fn check() -> Result<()> {
    doing("running nvcc");
    found(match Nvcc::find(None) {
        Ok(nvcc) => try_compiler(&nvcc).unwrap_or_else(|error| {
            Finding::warning(
                format!("{} does not work: {error}", nvcc.0.display()),
                format!(
                    "install g++; check NVCC, CUDA_HOME and NCCL_RS_KERNEL_ARCHS; or unset them \
                     and {FETCH}"
                ),
            )
        }),
        Err(_) => Finding::note("found no nvcc").remedy(format!("{FETCH}, or set CUDA_HOME")),
    });

    doing("searching for NCCL's headers");
    let installed = headers::installed();
    let wanted = cargo::list_or_variable(&[], "NCCL_RS_KERNEL_NCCL");
    match headers::choose(&wanted, &installed) {
        Ok(chosen) => {
            for headers in chosen {
                let (version, folder) = (headers.version, headers.folder.display());
                found(Finding::ok(format!(
                    "headers of NCCL {version} in {folder}"
                )));
                if headers.doca(&installed).is_err() {
                    found(Finding::warning(
                        "they lack DOCA, which GIN's GDAKI backend needs",
                        format!("{FETCH}, or build with `Build::gdaki(false)`"),
                    ));
                }
            }
        }
        Err(Error::NoHeaders { wanted: release }) if wanted.is_empty() => {
            found(Finding::note(format!("found no headers of {release}")).remedy(FETCH));
        }
        Err(error) => found(Finding::warning(
            error,
            "correct or unset NCCL_RS_KERNEL_NCCL",
        )),
    }
    Ok(())
}

fn try_compiler(nvcc: &Nvcc) -> Result<Finding> {
    let run = |arguments: &[&str]| {
        let output = nvcc.run(&Vec::from_iter(arguments.iter().map(OsString::from)))?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success(),
            "{} ({})",
            complaint.trim(),
            output.status
        );
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    };
    let banner = run(&["--version"])?;
    let release = banner.lines().find_map(|line| line.split_once("release "));
    // Even an empty file takes the host's compiler and CUDA's headers.
    run(&["-E", "-x", "cu", "/dev/null"])?;
    let archs = nvcc.architectures(&cargo::list_or_variable(&[], "NCCL_RS_KERNEL_ARCHS"))?;
    Ok(Finding::ok(format!(
        "{}: release {}, building for sm_{}",
        nvcc.0.display(),
        release.map_or("unknown", |(_, release)| release),
        archs.join(", sm_")
    )))
}
