//! The fleets that this user is signed in to, and which of them a command is for.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;
use coordinator::CLIENT_FILE;
use files::disk::{self, Survives};
use shared::base::ids::FleetName;
use shared::base::text::joined;

use crate::dev_dir;
use crate::failure::Failure;

/// Stands for the settings in the user's folder itself.
pub const DEFAULT: &str = "default";
const CURRENT_FILE: &str = "current-context";
const FOLDER: &str = "contexts";

/// What the command line or the environment has asked for.
pub enum Choice {
    File(PathBuf),
    Context(FleetName),
    Nothing,
}

impl Choice {
    /// A flag comes before a variable.
    pub fn of(file: Option<PathBuf>, context: Option<FleetName>) -> Result<Self, Failure> {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        match (file, context, variable("TIDEWALL_CONFIG"), variable("TIDEWALL_CONTEXT")) {
            (Some(_), Some(_), ..) => {
                Err(Failure::bad_input("give --config or --context, not both"))
            }
            (Some(file), ..) => Ok(Self::File(file)),
            (_, Some(name), ..) => Ok(Self::Context(name)),
            (.., Some(file), _) => Ok(Self::File(file.into())),
            (.., Some(name)) => (name.to_string_lossy().parse().map(Self::Context))
                .map_err(|why| Failure::bad_input(format_args!("TIDEWALL_CONTEXT: {why}"))),
            _ => Ok(Self::Nothing),
        }
    }

    pub fn file(&self) -> Result<Option<PathBuf>, Failure> {
        match self {
            Self::File(file) => Ok(Some(file.clone())),
            Self::Context(name) => Ok(Some(Contexts::of_user()?.file(name))),
            Self::Nothing => Ok(None),
        }
    }
}

/// The settings of a command that names none.
pub fn usual_file() -> Result<Option<PathBuf>, Failure> {
    let existing = |dir: &Path| Some(dir.join(CLIENT_FILE)).filter(|file| file.exists());
    if let Some(file) = existing(dev_dir::DEFAULT.as_ref()) {
        return Ok(Some(file));
    }
    if let Ok(contexts) = Contexts::of_user() {
        let current = contexts.current()?;
        // One that has been deleted must not leave commands to some other fleet.
        if current.as_str() != DEFAULT || contexts.has(&current) {
            return Ok(Some(contexts.file(&current)));
        }
    }
    Ok(existing(&coordinator::Settings::default().state_dir))
}

/// Each is a folder with a client's settings.
pub struct Contexts {
    dir: PathBuf,
}

impl Contexts {
    pub fn of_user() -> Result<Self, Failure> {
        let home = std::env::home_dir().map(|home| home.join(".config"));
        let dir = std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from);
        let dir = dir.filter(|dir| dir.is_absolute()).or(home);
        let dir = dir.ok_or_else(|| Failure::bad_input("there is no home folder; set HOME"))?;
        Ok(Self { dir: dir.join("tidewall") })
    }

    pub fn folder(&self, name: &FleetName) -> PathBuf {
        match name.as_str() {
            DEFAULT => self.dir.clone(),
            name => self.dir.join(FOLDER).join(name),
        }
    }

    pub fn file(&self, name: &FleetName) -> PathBuf {
        self.folder(name).join(CLIENT_FILE)
    }

    pub fn has(&self, name: &FleetName) -> bool {
        self.file(name).exists()
    }

    pub fn names(&self) -> Vec<FleetName> {
        let entries = fs::read_dir(self.dir.join(FOLDER)).into_iter().flatten().flatten();
        let folders = entries.filter_map(|entry| entry.file_name().into_string().ok());
        let names = folders.chain([DEFAULT.into()]).filter_map(|name| name.parse().ok());
        let names = std::collections::BTreeSet::from_iter(names.filter(|name| self.has(name)));
        names.into_iter().collect()
    }

    pub fn current(&self) -> Result<FleetName, Failure> {
        let path = self.dir.join(CURRENT_FILE);
        let read = || match path.exists() {
            true => anyhow::Ok(fs::read_to_string(&path)?.trim().parse()?),
            false => Ok(DEFAULT.parse()?),
        };
        let advice = || format!("cannot use {}; `tidewall context use` writes it", path.display());
        read().with_context(advice).map_err(Failure::bad_input)
    }

    pub fn make_current(&self, name: &FleetName) -> Result<(), Failure> {
        disk::create_private_dir(&self.dir)?;
        let line = format!("{name}\n");
        Ok(disk::replace(&self.dir.join(CURRENT_FILE), line.as_bytes(), Survives::PowerLoss)?)
    }

    /// Fails if `file` would be a context's, and there is no such context.
    pub fn check_known(&self, file: &Path) -> Result<(), Failure> {
        let folder = file.parent().filter(|it| it.parent() == Some(&self.dir.join(FOLDER)));
        let Some(name) = folder.filter(|_| !file.exists()).and_then(Path::file_name) else {
            return Ok(());
        };
        let advice = match joined(self.names(), ", ") {
            names if names.is_empty() => "`tidewall up` makes one".into(),
            names => format!("choose among {names}"),
        };
        Err(Failure::bad_input(format_args!("there is no context {}; {advice}", name.display())))
    }

    /// Says so if a command with no flag, here and now, would not go to the current context.
    pub fn what_overrides(&self) -> Option<String> {
        let (cause, file) = match Choice::of(None, None).ok()? {
            Choice::File(file) => ("TIDEWALL_CONFIG is set", file),
            Choice::Context(name) => ("TIDEWALL_CONTEXT is set", self.file(&name)),
            Choice::Nothing => {
                let file = usual_file().ok()?.filter(|it| it.starts_with(dev_dir::DEFAULT))?;
                ("this folder has a `tidewall dev` fleet", file)
            }
        };
        (file != self.file(&self.current().ok()?)).then(|| {
            format!("{cause}, so commands use {} unless they get --context", file.display())
        })
    }
}
