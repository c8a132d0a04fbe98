//! The builder that build scripts call.

mod job;

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use self::job::Job;
use crate::generate::{self, Source};
use crate::nvcc::path_argument;
use crate::{Error, Result, cargo, headers};

/// Compiles `.cu` files, and writes a Rust module with a launcher for each of their kernels.
#[derive(Clone, Debug, Default)]
pub struct Build {
    files: Vec<PathBuf>,
    includes: Vec<PathBuf>,
    defines: Vec<(String, String)>,
    flags: Vec<OsString>,
    archs: Vec<String>,
    nccl: Vec<String>,
    unsafe_kernels: Vec<String>,
    without_ptx: bool,
    without_gdaki: bool,
    compiler: Option<PathBuf>,
    out_dir: Option<PathBuf>,
}

impl Build {
    /// A build with no files.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a source file. Each is compiled by itself.
    pub fn file(&mut self, path: impl AsRef<Path>) -> &mut Self {
        self.files.push(path.as_ref().to_owned());
        self
    }

    /// Adds a folder to search for headers.
    pub fn include(&mut self, folder: impl AsRef<Path>) -> &mut Self {
        self.includes.push(folder.as_ref().to_owned());
        self
    }

    /// Defines a macro, as 1 if `value` is `None`.
    pub fn define<'a>(&mut self, name: &str, value: impl Into<Option<&'a str>>) -> &mut Self {
        self.defines.push((
            name.trim().to_owned(),
            value.into().unwrap_or("1").to_owned(),
        ));
        self
    }

    /// Passes an argument to nvcc as it is, such as `--use_fast_math`.
    pub fn flag(&mut self, flag: impl Into<OsString>) -> &mut Self {
        self.flags.push(flag.into());
        self
    }

    /// Adds an architecture, such as `90` or `sm_90a`.
    ///
    /// The default is `NCCL_RS_KERNEL_ARCHS`, or else those of 75, 80, 90, 100 and 120 that nvcc knows.
    pub fn arch(&mut self, arch: &str) -> &mut Self {
        self.archs.push(arch.to_owned());
        self
    }

    /// Whether to embed PTX for the newest architecture, which later GPUs can run. On by default.
    pub fn ptx(&mut self, embed: bool) -> &mut Self {
        self.without_ptx = !embed;
        self
    }

    /// Adds an NCCL to compile for: a release such as `2.32.7`, or the folder of its headers.
    ///
    /// The default is `NCCL_RS_KERNEL_NCCL`, or else each layout of the device API that is
    /// installed. A program picks the code that fits the library that it has loaded.
    pub fn nccl(&mut self, release_or_folder: impl AsRef<Path>) -> &mut Self {
        self.nccl
            .push(release_or_folder.as_ref().to_string_lossy().into_owned());
        self
    }

    /// Whether to compile GIN's GDAKI backend, in which the GPU drives the NIC. On by default.
    ///
    /// Without it, kernels refuse to load on a devcomm that uses that backend.
    pub fn gdaki(&mut self, compile: bool) -> &mut Self {
        self.without_gdaki = !compile;
        self
    }

    /// Makes launching the kernel or template of this C++ name `unsafe`, because it cannot promise
    /// what `include_kernels!` asks: one that leaves its flush to a later kernel, for instance.
    pub fn unsafe_launch(&mut self, kernel: &str) -> &mut Self {
        self.unsafe_kernels.push(kernel.trim().to_owned());
        self
    }

    /// Names the nvcc to use.
    pub fn compiler(&mut self, nvcc: impl AsRef<Path>) -> &mut Self {
        self.compiler = Some(nvcc.as_ref().to_owned());
        self
    }

    /// Names the folder for the output, in place of Cargo's `OUT_DIR`.
    pub fn out_dir(&mut self, folder: impl AsRef<Path>) -> &mut Self {
        self.out_dir = Some(folder.as_ref().to_owned());
        self
    }

    /// Builds the module for `nccl::include_kernels!(unsafe mod NAME)`, or has Cargo show the error
    /// and fail the build.
    pub fn compile(&self, name: &str) {
        if let Err(error) = self.try_compile(name) {
            cargo::show("error", &error.to_string());
        }
    }

    /// As [`compile`](Self::compile), but returns the module's path or the error.
    pub fn try_compile(&self, name: &str) -> Result<PathBuf> {
        let (mut job, out_dir) = self.begin(name)?;
        let installed = headers::installed();
        let releases = headers::choose(
            &cargo::list_or_variable(&self.nccl, "NCCL_RS_KERNEL_NCCL"),
            &installed,
        )?;
        let mut sources = Vec::new();
        for (index, file) in self.files.iter().enumerate() {
            cargo::watch_file(file);
            fs::metadata(file).map_err(Error::io(file))?;
            let images = releases
                .iter()
                .map(|headers| job.image(index, file, headers, &installed));
            sources.push(Source {
                file: file.clone(),
                images: images.collect::<Result<_>>()?,
            });
        }
        job.tell_cargo();

        let module = out_dir.join(format!("{name}.rs"));
        write(
            &module,
            &generate::module(&sources, &self.unsafe_kernels, !self.without_gdaki)?,
        )?;
        Ok(module)
    }

    /// Compiles the one file, which includes none of NCCL's headers, to `NAME.fatbin`, with no
    /// launchers. It is how `nccl-fast` gets one image for every release.
    #[doc(hidden)]
    pub fn try_compile_image(&self, name: &str) -> Result<PathBuf> {
        let (mut job, out_dir) = self.begin(name)?;
        let (file, code) = (&self.files[0], out_dir.join(format!("{name}.fatbin")));
        cargo::watch_file(file);
        job.code(file, None, &job.common_arguments(file, &[])?, &code)?;
        job.tell_cargo();
        Ok(code)
    }

    /// A job, and the folder for its output.
    fn begin(&self, name: &str) -> Result<(Job<'_>, PathBuf)> {
        require_identifier("the module's name", name)?;
        if self.files.is_empty() {
            return Err(Error::Setting(format!(
                "module `{name}` has no source: call `Build::file`"
            )));
        }
        let out_dir = self
            .out_dir
            .clone()
            .or_else(|| cargo::variable("OUT_DIR").map(PathBuf::from));
        let out_dir = out_dir.ok_or_else(|| {
            Error::Setting("outside a build script, call `Build::out_dir`".into())
        })?;
        let job = Job::new(
            self,
            path_argument(&out_dir.join(format!("{name}.kernels")))?.into(),
        )?;

        Ok((job, out_dir))
    }
}

fn require_identifier(what: &str, name: &str) -> Result<()> {
    let starts_well = name.starts_with(|c: char| !c.is_ascii_digit());
    if starts_well && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
        return Ok(());
    }
    Err(Error::Setting(format!(
        "{what} must be an identifier, but is {name:?}"
    )))
}

fn write(path: &Path, text: &str) -> Result<()> {
    fs::write(path, text).map_err(Error::io(path))
}
