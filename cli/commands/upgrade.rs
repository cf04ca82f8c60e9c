//! `tidewall upgrade`.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::Context;
use clap::Args;
use shared::api::plan::Intent;
use shared::base::digest::{Digest, Hasher};
use shared::base::units::Size;
use shared::spec::service::Artifact;
use shared::wire::package::{MAX_PACKAGE_SIZE, MAX_PACKAGES, Package, STEP_FROM_THE_FIRST_RELEASE};
use shared::wire::{Problem, ProblemCode};
use transport::routes::coordinator::InspectPackage;

use crate::change::{self, ChangeFlags};
use crate::connection::Connection;
use crate::failure::Failure;
use crate::output::Output;
use crate::{package, upload};

#[derive(Args)]
pub struct UpgradeFlags {
    /// A Debian package of Tidewall. Give one for each architecture that the hosts have
    /// [default: one made of this program]
    #[arg(value_name = "PACKAGE", num_args = 1..=MAX_PACKAGES)]
    packages: Vec<PathBuf>,
    #[command(flatten)]
    change: ChangeFlags,
}

pub async fn run(
    connection: &Connection,
    mut flags: UpgradeFlags,
    definition: clap::Command,
    output: Output,
) -> Result<(), Failure> {
    let own =
        flags.packages.is_empty().then(|| package::Package::of_this_program()?.make(definition));
    let own = own.transpose().context("cannot make a package of this program")?;
    flags.packages.extend(own.iter().map(|file| file.path().to_owned()));
    let measured =
        flags.packages.iter().map(|file| measure(file).map_err(|why| unusable(file, why)));
    let artifacts: Vec<_> = measured.collect::<Result<_, _>>()?;
    let mut packages = Vec::new();
    for (file, artifact) in flags.packages.iter().zip(&artifacts) {
        packages.push(hand_in(connection, file, artifact).await?);
    }
    packages.sort_by(|a, b| a.build.architecture.cmp(&b.build.architecture));
    change::run(connection, Intent::Upgrade { packages }, &flags.change, output).await
}

fn unusable(file: &Path, why: impl std::fmt::Display) -> Failure {
    Failure::bad_input(format_args!("cannot upgrade to {}: {why:#}", file.display()))
}

fn measure(path: &Path) -> anyhow::Result<Artifact> {
    // It is read twice, which a pipe cannot be.
    let facts = std::fs::metadata(path)?;
    anyhow::ensure!(facts.is_file(), "it is not a file");
    anyhow::ensure!(
        facts.len() <= MAX_PACKAGE_SIZE.0,
        "it is over the limit of {MAX_PACKAGE_SIZE}"
    );
    let (mut file, mut hasher) = (File::open(path)?, Hasher::default());
    // So that a slip of the hand sends no other file to the coordinator.
    let mut magic = Vec::new();
    file.by_ref().take(21).read_to_end(&mut magic)?;
    anyhow::ensure!(magic == b"!<arch>\ndebian-binary", "it is not a Debian package");
    let size = Size(io::copy(&mut magic.as_slice().chain(file), &mut hasher)?);
    Ok(Artifact { digest: hasher.finish(), size })
}

/// The coordinator reads it, since this machine need not have dpkg.
async fn hand_in(
    connection: &Connection,
    file: &Path,
    artifact: &Artifact,
) -> Result<Package, Failure> {
    let explain = |problem: Problem| match problem.code {
        ProblemCode::BadRequest => unusable(file, problem),
        ProblemCode::NotFound => Failure::new(
            "blocked",
            format_args!("the coordinator is of the first release; {STEP_FROM_THE_FIRST_RELEASE}"),
        ),
        _ => problem.into(),
    };
    let inspect = async |digest: Digest| {
        connection.execute(InspectPackage::request(&digest)).await.map_err(explain)
    };
    if let Some(package) = inspect(artifact.digest).await? {
        return Ok(package);
    }
    upload::send(connection, vec![(artifact, file)]).await?;
    let gone = || Failure::new("failed", "another coordinator leads now; try again");
    inspect(artifact.digest).await?.ok_or_else(gone)
}
