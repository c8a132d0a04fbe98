//! A call's route may depend only on what its ranks must agree on.

use nccl::cudarc::driver::CudaContext;
use nccl::kernel_rt::lies_in_window;
use nccl::{Comm, Config, Result};
use nccl_tests::jobs::on_simulator;

#[test]
fn only_the_comms_own_windows_count() -> Result<()> {
    on_simulator();
    let gpu = [CudaContext::new(0)?];
    let alone = || Comm::from_contexts(&gpu, &Config::new()).map(|mut comms| comms.remove(0));
    let (comm, other) = (alone()?, alone()?);
    let (own, foreign) = (comm.window::<f32>(8)?, other.window::<f32>(8)?);
    let (plain, mut registered) = (comm.alloc::<f32>(8)?, comm.alloc::<f32>(8)?);
    registered.register(&other)?;

    let place = (&comm).into();
    assert!(lies_in_window(place, &own) && lies_in_window(place, &own.slice(3..)?));
    assert!(!lies_in_window(place, &foreign));
    assert!(!lies_in_window(place, &registered) && !lies_in_window((&other).into(), &registered));
    assert!(!lies_in_window(place, &plain));
    Ok(())
}
