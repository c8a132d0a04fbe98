//! The CUDA driver and the GPUs that it shows.

use std::{env, fs};

use anyhow::Result;
use nccl::cudarc::driver::result::device;
use nccl::cudarc::driver::sys::CUdevice_attribute::*;
use nccl_sys::LoadError;

use super::child::{doing, found};
use super::report::{Finding, counted, size};

pub fn check() -> Result<()> {
    if let Ok(text) = fs::read_to_string("/proc/driver/nvidia/version")
        && let Some(line) = text.lines().next()
    {
        found(Finding::note(line));
    }
    doing("starting the CUDA driver");
    let driver = match nccl_sys::probe_driver() {
        Ok(driver) => driver,
        Err(LoadError::NoDriver(why)) => {
            found(Finding::problem(
                format!("cannot load the CUDA driver: {why}"),
                "install NVIDIA's driver or, in a container, give it the GPUs \
                 (`docker run --gpus all`)",
            ));
            return Ok(());
        }
        Err(error) => return Err(error.into()),
    };
    found(Finding::ok(format!(
        "the driver supports CUDA {} and shows {}",
        driver.version(),
        counted(driver.device_count(), "GPU")
    )));
    let visible = env::var("CUDA_VISIBLE_DEVICES");
    if let Ok(list) = &visible {
        found(Finding::note(format!("CUDA_VISIBLE_DEVICES is {list:?}")));
    }
    if driver.device_count() == 0 {
        let remedy = match visible {
            Ok(_) => "unset CUDA_VISIBLE_DEVICES, or have it name a GPU that `nvidia-smi -L` lists",
            Err(_) => "check `nvidia-smi`, and ask the scheduler or container runtime for a GPU",
        };
        found(Finding::problem("this process sees no GPU", remedy));
        return Ok(());
    }
    match nccl::device_count() {
        Ok(count) => (0..count).try_for_each(describe)?,
        Err(error) => found(Finding::problem(error, "upgrade NVIDIA's driver")),
    }
    Ok(())
}

/// Makes no context, so it also works on a GPU that is full or taken.
fn describe(ordinal: usize) -> Result<()> {
    doing(format!("asking about GPU {ordinal}"));
    let gpu = device::get(ordinal as i32)?;
    // SAFETY: the driver has just given this device.
    let attribute = |attribute| unsafe { device::get_attribute(gpu, attribute) };
    // SAFETY: as above.
    let memory = unsafe { device::total_mem(gpu) }?;
    found(Finding::ok(format!(
        "GPU {ordinal}: {}, sm_{}{}, {}",
        device::get_name(gpu)?,
        attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
        attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        size(memory as u64)
    )));
    if attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_MODE).is_ok_and(|mode| mode != 0) {
        found(Finding::warning(
            format!("GPU {ordinal} is not in the default compute mode, so ranks cannot share it"),
            "start at most one rank for each GPU, or run `nvidia-smi -c DEFAULT` as root",
        ));
    }
    Ok(())
}
