//! The runs of nvcc that a build comes to.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

use nccl_sys::Version;

use super::{Build, require_identifier, write};
use crate::generate::Image;
use crate::headers::Headers;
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

impl Build {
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
pub struct Job<'a> {
    build: &'a Build,
    nvcc: Nvcc,
    archs: Vec<String>,
    scratch: PathBuf,
    used: BTreeSet<PathBuf>,
    warnings: BTreeSet<String>,
}

impl<'a> Job<'a> {
    pub fn new(build: &'a Build, scratch: PathBuf) -> Result<Self> {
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
    pub fn image(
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
    pub fn code(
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

    pub fn tell_cargo(&self) {
        self.used.iter().for_each(|file| cargo::watch_file(file));
        self.warnings
            .iter()
            .for_each(|text| cargo::show("warning", text));
    }

    /// `nccl` lists the folders of NCCL's headers.
    pub fn common_arguments(&self, file: &Path, nccl: &[PathBuf]) -> Result<Vec<OsString>> {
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
