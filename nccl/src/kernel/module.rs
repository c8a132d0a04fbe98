//! Choosing the image that fits the loaded NCCL, and loading it.

use std::collections::BTreeMap;
use std::sync::Arc;

use cudarc::driver::{CudaContext, DriverError, result, sys};
use nccl_sys::Version;
use nccl_sys::device::{v2_28, v2_32};
use parking_lot::Mutex;

use super::signature::{Image, Module};
use crate::{Error, Result, cuda};

/// By context and image. None is unloaded: that waits for the whole GPU, where a kernel may be
/// waiting for this thread. Loading may too, so ranks that share a GPU share the module.
static LOADED: Mutex<BTreeMap<(usize, usize), usize>> = Mutex::new(BTreeMap::new());

impl Module {
    /// The index of the image for `loaded`: of that very release, or else of its layout.
    pub(super) fn fitting(&self, call: &'static str, loaded: Version) -> Result<usize> {
        let built: Vec<_> = self
            .images
            .iter()
            .map(|image| Version::from_code(image.nccl))
            .collect();
        let layout = [v2_28::VERSIONS, v2_32::VERSIONS]
            .into_iter()
            .find(|layout| layout.contains(&loaded));
        let exact = built.iter().position(|&version| version == loaded);
        exact.or_else(|| built.iter().position(|version| layout.as_ref().is_some_and(|layout| layout.contains(version)))).ok_or_else(|| {
            let built: Vec<_> = built.iter().map(Version::to_string).collect();
            Error::unsupported(
                call,
                format!(
                    "{} was built for NCCL {}, but NCCL {loaded} is loaded and its device API differs; \
                     build with NCCL_RS_KERNEL_NCCL={loaded} or `Build::nccl`",
                    self.file,
                    built.join(" and ")
                ),
            )
        })
    }

    /// # Safety
    ///
    /// `image` is one of this module's, and holds a fat binary.
    pub(super) unsafe fn load(
        &self,
        call: &'static str,
        image: &'static Image,
        context: &Arc<CudaContext>,
    ) -> Result<sys::CUmodule> {
        cuda::bind(context)?;
        let key = (context.cu_ctx() as usize, image.code.0.as_ptr() as usize);
        let mut loaded = LOADED.lock();
        if let Some(&module) = loaded.get(&key) {
            return Ok(module as _);
        }
        // SAFETY: the caller's promise.
        let module = match unsafe { result::module::load_data(image.code.0.as_ptr().cast()) } {
            Err(DriverError(
                sys::CUresult::CUDA_ERROR_NO_BINARY_FOR_GPU
                | sys::CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION,
            )) => {
                let (major, minor) = context.compute_capability()?;
                let reason = format!(
                    "{} has no code for this GPU; build with NCCL_RS_KERNEL_ARCHS={major}{minor} or `Build::arch`",
                    self.file
                );
                return Err(Error::unsupported(call, reason));
            }
            module => module?,
        };
        // The module lasts as long as its context.
        std::mem::forget(context.clone());
        loaded.insert(key, module as usize);
        Ok(module)
    }
}
