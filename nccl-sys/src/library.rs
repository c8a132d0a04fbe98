//! The one NCCL of this process.

use std::ops::Deref;
use std::path::{Path, PathBuf};

use once_cell::sync::OnceCell;

use crate::search::{self, Candidate, Source};
use crate::{Functions, LoadError, Rejection, Version, loader};

static LIBRARY: OnceCell<Library> = OnceCell::new();

/// A loaded NCCL. It dereferences to its [`Functions`], and is never unloaded.
#[derive(Debug)]
pub struct Library {
    functions: Functions,
    pub(crate) handle: libloading::Library,
    version: Version,
    path: PathBuf,
    source: Source,
    passed_over: Vec<Candidate>,
}

/// Loads the first NCCL of the [`search`] that serves, or returns the one that is loaded.
///
/// A failure is not remembered: the next call searches again.
pub fn load() -> Result<&'static Library, LoadError> {
    LIBRARY.get_or_try_init(|| {
        if let Some(path) = search::named() {
            return open_named(search::named_file(&path));
        }
        let mut tried = Vec::new();
        for mut candidate in search::candidates() {
            match Library::open(&candidate) {
                Ok(library) => {
                    return Ok(Library {
                        passed_over: tried,
                        ..library
                    });
                }
                Err(why) => candidate.verdict = Err(why),
            }
            tried.push(candidate);
        }
        Err(LoadError::NotFound { tried })
    })
}

/// Loads the NCCL at `path`, a file or a folder that holds one, for [`load`] to return from now on.
///
/// It is an error if that library does not serve, or if another has been loaded already.
pub fn load_from(path: impl AsRef<Path>) -> Result<&'static Library, LoadError> {
    let wanted = search::named_file(path.as_ref());
    LIBRARY
        .get_or_try_init(|| open_named(wanted.clone()))?
        .if_at(wanted)
}

/// Takes the NCCL that other code has loaded into this process, for [`load`] to return from now
/// on, whatever `NCCL_RS_LIBRARY` says. Only that one may be given the other code's comms.
///
/// It is an error if there is none, if it does not serve, or if [`load`] has returned another.
pub fn load_resident() -> Result<&'static Library, LoadError> {
    let path = loader::already_loaded().ok_or(LoadError::NoneResident)?;
    let open = || {
        Library::open(&Candidate::at(Source::Process, path.clone())).map_err(|why| {
            LoadError::Resident {
                path: path.clone(),
                why,
            }
        })
    };
    LIBRARY.get_or_try_init(open)?.if_at(path)
}

fn open_named(path: PathBuf) -> Result<Library, LoadError> {
    Library::open(&Candidate::at(Source::Named, path.clone()))
        .map_err(|why| LoadError::Named { path, why })
}

impl Library {
    fn open(candidate: &Candidate) -> Result<Self, Rejection> {
        candidate.verdict.clone()?;
        let path = candidate.path.clone().ok_or(Rejection::NoFile)?;
        // SAFETY: the file is installed as NCCL and exports NCCL's functions. Like any library
        // that a program links, it is trusted to be what it says.
        let handle = unsafe { loader::open(&path) }
            .map_err(|error| Rejection::Unusable(loader::describe(&error)))?;
        // SAFETY: as above; and the handle is stored beside the table.
        let functions = unsafe { Functions::resolve(&handle) }.map_err(Rejection::MissingSymbol)?;
        let mut code = 0;
        // SAFETY: `code` is valid for writes. The call fails only for a null pointer.
        unsafe { functions.ncclGetVersion(&mut code) };
        let version = Version::from_code(code);
        if version < Version::MINIMUM {
            return Err(Rejection::TooOld(version));
        }
        Ok(Self {
            functions,
            handle,
            version,
            path,
            source: candidate.source,
            passed_over: Vec::new(),
        })
    }

    fn if_at(&self, wanted: PathBuf) -> Result<&Self, LoadError> {
        let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.to_owned());
        if real(&wanted) != real(&self.path) {
            return Err(LoadError::AlreadyLoaded {
                wanted,
                loaded: self.path.clone(),
            });
        }
        Ok(self)
    }

    pub(crate) fn lacks(&self, symbol: &str) -> LoadError {
        LoadError::MissingSymbol {
            library: format!("NCCL {}", self.version),
            symbol: symbol.to_owned(),
        }
    }

    /// The release, as the library reports it.
    pub fn version(&self) -> Version {
        self.version
    }

    /// The file that was loaded.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What led the search to it.
    pub fn source(&self) -> Source {
        self.source
    }

    /// The places that came before it in the search, each with the reason why it did not serve.
    pub fn passed_over(&self) -> &[Candidate] {
        &self.passed_over
    }
}

impl Deref for Library {
    type Target = Functions;

    #[inline]
    fn deref(&self) -> &Functions {
        &self.functions
    }
}
