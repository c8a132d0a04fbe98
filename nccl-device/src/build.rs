//! The builder that build scripts call.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

use nccl_sys::Version;

use crate::generate::{self, Image, Source};
use crate::headers::{self, Headers};
use crate::nvcc::{self, Nvcc, path_argument};
use crate::{Error, Result, cargo, signature};

const HELPERS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/include");

/// Comes first on the include path, so that kernels written for NCCL alone get our mends too.
const NCCL_DEVICE_H: &str =
    "#pragma once\n#include_next <nccl_device.h>\n#include <nccl_rs/mend.cuh>\n";

/// For the pass that describes kernels. nvcc leaves out an unused `__grid_constant__` parameter, and
/// describes very large functions only roughly.
const DESCRIBE_EVERYTHING: &str = "#ifdef NCCL_RS_DESCRIBING
#undef __grid_constant__
#define __grid_constant__
#undef __forceinline__
#define __forceinline__ inline
#endif
";

/// For later architectures, nvcc can leave out even a parameter that is used, if another is large.
const LAST_FULLY_DESCRIBED: &str = "90";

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

    /// The macros, as a header: on a command line, nvcc and its shell would interpret them.
    fn prelude(&self) -> Result<String> {
        let mut text = DESCRIBE_EVERYTHING.to_owned();
        if self.without_gdaki {
            text += "#define NCCL_GIN_GDAKI_ENABLE 0\n";
        }
        for (name, value) in &self.defines {
            require_identifier("a macro's name", name)?;
            if name == "NCCL_GIN_GDAKI_ENABLE" {
                return Err(Error::Setting(format!(
                    "call `Build::gdaki` in place of defining {name}"
                )));
            }
            if value.contains(['\n', '\r']) || value.trim_end().ends_with('\\') {
                return Err(Error::Setting(format!(
                    "the value of macro {name} must be one line"
                )));
            }
            writeln!(text, "#define {name} {value}").expect("a string takes any text");
        }
        Ok(text)
    }
}

/// What the compilations of one module share.
struct Job<'a> {
    build: &'a Build,
    nvcc: Nvcc,
    archs: Vec<String>,
    scratch: PathBuf,
    used: BTreeSet<PathBuf>,
    warnings: BTreeSet<String>,
}

impl<'a> Job<'a> {
    fn new(build: &'a Build, scratch: PathBuf) -> Result<Self> {
        fs::create_dir_all(&scratch).map_err(Error::io(&scratch))?;
        write(&scratch.join("prelude.h"), &build.prelude()?)?;
        write(&scratch.join("nccl_device.h"), NCCL_DEVICE_H)?;
        let nvcc = Nvcc::find(build.compiler.as_deref())?;
        let archs = nvcc.architectures(&cargo::list_or_variable(
            &build.archs,
            "NCCL_RS_KERNEL_ARCHS",
        ))?;
        Ok(Self {
            build,
            nvcc,
            archs,
            scratch,
            used: BTreeSet::new(),
            warnings: BTreeSet::new(),
        })
    }

    /// Compiles `file` twice: for the code, and with debug information for its kernels' signatures.
    fn image(
        &mut self,
        index: usize,
        file: &Path,
        headers: &Headers,
        installed: &[Headers],
    ) -> Result<Image> {
        let output = |extension: &str| {
            self.scratch
                .join(format!("{index}-{}.{extension}", headers.version))
        };
        let (code, described) = (output("fatbin"), output("cubin"));
        let mut nccl = vec![headers.folder.clone()];
        if !self.build.without_gdaki {
            nccl.push(headers.doca(installed)?);
        }
        let common = self.common_arguments(file, &nccl)?;
        self.code(file, Some(headers.version), &common, &code)?;

        let describe = |arch: &str| {
            let arch = format!("-arch=sm_{arch}");
            let mut arguments = ["-cubin", "-G", "-w", "-DNCCL_RS_DESCRIBING", &arch, "-o"]
                .map(OsString::from)
                .to_vec();
            arguments.push((&described).into());
            arguments.extend_from_slice(&common);
            self.run(file, Some(headers.version), &arguments)?;
            fs::read(&described).map_err(Error::io(&described))
        };
        let newest = describe(self.newest())?;
        let is_later =
            self.newest().trim_end_matches(['a', 'f']).len() > LAST_FULLY_DESCRIBED.len();
        let kernels = match signature::kernels(&newest, None) {
            Ok(kernels) if kernels.iter().all(signature::Kernel::is_whole) => kernels,
            _ if is_later => signature::kernels(&newest, Some(&describe(LAST_FULLY_DESCRIBED)?))?,
            kernels => kernels?,
        };
        Ok(Image {
            nccl: headers.version,
            code,
            kernels,
        })
    }

    fn newest(&self) -> &str {
        self.archs.last().expect("there is always an architecture")
    }

    /// Compiles `file` for each architecture, into the fat binary `code`.
    fn code(
        &mut self,
        file: &Path,
        nccl: Option<Version>,
        common: &[OsString],
        code: &Path,
    ) -> Result<()> {
        let (rule, newest) = (code.with_extension("d"), self.newest());
        let mut for_code: Vec<OsString> = vec![
            "-fatbin".into(),
            "-Xfatbin=-compress-all".into(),
            "-MD".into(),
        ];
        for_code.extend([
            "-MT".into(),
            "code".into(),
            "-MF".into(),
            (&rule).into(),
            "-o".into(),
            code.into(),
        ]);
        for_code.extend(
            self.archs
                .iter()
                .map(|arch| format!("-gencode=arch=compute_{arch},code=sm_{arch}").into()),
        );
        if !self.build.without_ptx {
            for_code.push(format!("-gencode=arch=compute_{newest},code=compute_{newest}").into());
        }
        for_code.extend(cargo::variable("NUM_JOBS").map(|jobs| format!("--threads={jobs}").into()));
        let warnings = self.run(file, nccl, &[&for_code, common].concat())?;
        self.warnings.insert(warnings);
        let rule = fs::read_to_string(&rule).map_err(Error::io(&rule))?;
        self.used
            .extend(nvcc::prerequisites(&rule).filter(|used| !used.starts_with(&self.scratch)));
        Ok(())
    }

    /// Runs nvcc, and gives its warnings.
    fn run(&self, file: &Path, nccl: Option<Version>, arguments: &[OsString]) -> Result<String> {
        let output = self.nvcc.run(arguments)?;
        let printed = [output.stdout, output.stderr].concat();
        let (file, messages) = (
            file.to_owned(),
            distinct_paragraphs(&String::from_utf8_lossy(&printed)),
        );
        match nccl {
            _ if output.status.success() => Ok(messages),
            Some(nccl) => Err(Error::Compile {
                file,
                nccl,
                messages,
            }),
            None => Err(Error::CompileImage { file, messages }),
        }
    }

    fn tell_cargo(&self) {
        self.used.iter().for_each(|file| cargo::watch_file(file));
        self.warnings
            .iter()
            .for_each(|text| cargo::show("warning", text));
    }

    /// `nccl` lists the folders of NCCL's headers.
    fn common_arguments(&self, file: &Path, nccl: &[PathBuf]) -> Result<Vec<OsString>> {
        let ours = [self.scratch.clone(), HELPERS.into()];
        let mut arguments: Vec<OsString> = vec!["-x".into(), "cu".into()];
        for folder in ours.iter().chain(nccl).chain(&self.build.includes) {
            arguments.extend(["-I".into(), path_argument(folder)?]);
        }
        let names_standard = |flag: &OsString| {
            flag.to_string_lossy()
                .trim_start_matches('-')
                .starts_with("std")
        };
        if !self.build.flags.iter().any(names_standard) {
            arguments.push("-std=c++17".into());
        }
        arguments.extend([
            "--pre-include".into(),
            self.scratch.join("prelude.h").into(),
            path_argument(file)?,
        ]);
        arguments.extend_from_slice(&self.build.flags);
        Ok(arguments)
    }
}

/// nvcc repeats each diagnostic for each architecture.
fn distinct_paragraphs(messages: &str) -> String {
    let mut seen = BTreeSet::new();
    let paragraphs = messages
        .split("\n\n")
        .map(str::trim_end)
        .filter(|paragraph| seen.insert(*paragraph));
    paragraphs.collect::<Vec<_>>().join("\n\n")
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
