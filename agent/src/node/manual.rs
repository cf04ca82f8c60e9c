//! Whose orders the agent takes: a coordinator's, or since an administrator's write, only theirs.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use files::disk::{self, Survives};
use shared::wire::manual::Manual;
use shared::wire::{Problem, ProblemCode};
use tokio::sync::RwLock;

use crate::reports::Reporter;

const MANUAL_FILE: &str = "manual.json";

#[derive(Clone)]
pub struct ManualMode {
    /// A coordinator's orders run side by side, and an administrator's alone.
    manual: Arc<RwLock<Option<Manual>>>,
    file: PathBuf,
    reporter: Reporter,
}

impl ManualMode {
    pub fn load(dir: &Path, reporter: Reporter) -> Self {
        let file = dir.join(MANUAL_FILE);
        let manual: Option<Manual> =
            disk::load(&file).map(Option::flatten).unwrap_or_else(|error| {
                // Only a write by hand makes the file, so what runs may be someone's work.
                tracing::error!("{error:#}; the node is in manual mode");
                Some(Manual { by: "someone".into(), since: SystemTime::now().into() })
            });
        reporter.edit_host(|host| host.manual.clone_from(&manual));
        Self { manual: Arc::new(RwLock::new(manual)), file, reporter }
    }

    pub async fn by_coordinator<T>(
        &self,
        order: impl Future<Output = Result<T, Problem>>,
    ) -> Result<T, Problem> {
        let manual = self.manual.read().await;
        match &*manual {
            Some(manual) => {
                Err(Problem::new(ProblemCode::ManualMode, format_args!("the node is {manual}")))
            }
            None => order.await,
        }
    }

    /// Manual mode is on disk before the write takes effect. A refused write does not begin it.
    pub async fn by_hand<T>(
        &self,
        by: String,
        write: impl Future<Output = Result<T, Problem>>,
    ) -> Result<T, Problem> {
        let mut manual = self.manual.write().await;
        let is_first = manual.is_none();
        if is_first {
            self.set(&mut manual, Some(Manual { by, since: SystemTime::now().into() }))?;
        }
        let outcome = write.await;
        match (&outcome, &*manual) {
            (Err(_), _) if is_first => self.set(&mut manual, None)?,
            (Ok(_), Some(manual)) if is_first => tracing::warn!("the node is {manual}"),
            _ => {}
        }
        outcome
    }

    pub async fn hand_back(&self) -> Result<(), Problem> {
        let mut manual = self.manual.write().await;
        if manual.is_some() {
            self.set(&mut manual, None)?;
            tracing::info!("the node takes the coordinator's orders again");
        }
        Ok(())
    }

    fn set(&self, current: &mut Option<Manual>, new: Option<Manual>) -> Result<(), Problem> {
        if let Some(dir) = self.file.parent() {
            files::ballast::make_room(dir);
        }
        let stored = match &new {
            Some(_) => disk::save(&self.file, &new, Survives::PowerLoss),
            // Removing works on a full disk too.
            None => (std::fs::remove_file(&self.file))
                .or_else(|error| if self.file.exists() { Err(error) } else { Ok(()) })
                .and_then(|()| self.file.parent().map_or(Ok(()), disk::sync_dir))
                .map_err(Into::into),
        };
        stored.map_err(|error| Problem::new(ProblemCode::Storage, error))?;
        self.reporter.edit_host(|host| host.manual.clone_from(&new));
        *current = new;
        Ok(())
    }
}
