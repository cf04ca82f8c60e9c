//! Builds an image with the user's own `docker` command, and so with their builder, cache and logins.

use std::collections::BTreeSet;
use std::io::{self, BufReader, BufWriter};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, anyhow, bail, ensure};
use shared::base::digest::Digest;
use shared::base::text::joined;
use shared::fleet_file::Build;

use super::context::{BuildContext, SENT_DOCKERFILE};
use super::saved::{Origin, SavedImage};
use crate::output::complain;

#[derive(Clone, Copy)]
enum Builder {
    BuildKit,
    Classic,
}

/// That its context and its Dockerfile exist. Returns it with whole paths.
pub fn check(build: &Build, base: &Path) -> anyhow::Result<Build> {
    let context = base.join(&build.context);
    let whole = context.canonicalize();
    let whole = whole.with_context(|| format!("cannot read the context {}", context.display()))?;
    ensure!(whole.is_dir(), "the context {} is not a folder", context.display());
    let mut dockerfile = whole.join(&build.dockerfile);
    // Docker takes this spelling too.
    if build.dockerfile == "Dockerfile" && !dockerfile.exists() {
        dockerfile.set_file_name("dockerfile");
    }
    ensure!(dockerfile.is_file(), "there is no file {}", whole.join(&build.dockerfile).display());
    let text = |path: &Path| {
        let text = path.to_str().map(String::from);
        text.with_context(|| format!("the path {} is not UTF-8", path.display()))
    };
    let dockerfile = dockerfile.components().collect::<std::path::PathBuf>();
    Ok(Build { context: text(&whole)?, dockerfile: text(&dockerfile)?, ..build.clone() })
}

fn docker(arguments: &[&str]) -> Command {
    let mut command = Command::new("docker");
    command.args(arguments).stdin(Stdio::null());
    command
}

fn start(command: &mut Command) -> anyhow::Result<Child> {
    command.spawn().context("a build needs the `docker` command, which cannot be run")
}

fn builder() -> Builder {
    let is_off = std::env::var("DOCKER_BUILDKIT").is_ok_and(|it| it == "0" || it == "false");
    let has_buildx = || docker(&["buildx", "version"]).output().is_ok_and(|it| it.status.success());
    if !is_off && has_buildx() { Builder::BuildKit } else { Builder::Classic }
}

/// `build` comes from [`check`].
pub fn run(build: &Build, left_out: &BTreeSet<PathBuf>) -> anyhow::Result<SavedImage> {
    let context = BuildContext::survey(build, left_out)?;
    let platform = build.platform.as_ref().map(|it| format!(" for {it}")).unwrap_or_default();
    complain(format_args!("Building {}{platform}", build.dockerfile));
    // A build that reads an `env_file` would otherwise go without it in silence.
    let withheld = joined(context.withheld().map(Path::display), ", ");
    if !withheld.is_empty() {
        complain(format_args!(
            "Its context is without {withheld}; give it what it needs as `args`"
        ));
    }
    // It keeps the classic builder's cache from being pruned, and passes to the next build.
    let Build { context: root, dockerfile, args, target, platform } = build;
    let recipe = Digest::of_json(&(root, dockerfile, args, target, platform));
    let tag = format!("tidewall-build:{}", recipe.short());
    // Another build on the same Docker may take that tag meanwhile, so this one has its own too.
    let own_tag = format!("{tag}-{:x}", files::random::random_bits());
    make(build, &context, &[&tag, &own_tag])?;
    let image = save(&own_tag);
    docker(&["image", "rm", "--no-prune", &own_tag]).output()?;

    let image = image?;
    let built_for = &image.declared.architectures;
    if let Some(wanted) = architecture(build).filter(|it| !built_for.contains(*it)) {
        bail!(
            "Docker built it for {}, not for {wanted}; use Docker's buildx, and a base image that exists for {wanted}",
            joined(built_for, " and ")
        );
    }
    Ok(image)
}

/// As images name it.
fn architecture(build: &Build) -> Option<&str> {
    Some(match build.platform.as_ref()?.split('/').nth(1)? {
        "aarch64" => "arm64",
        "i386" => "386",
        same => same,
    })
}

fn options(build: &Build, tags: &[&str]) -> Vec<String> {
    let Build { context: _, dockerfile: _, args, target, platform } = build;
    (args.iter().map(|(name, value)| format!("--build-arg={name}={value}")))
        .chain(target.iter().map(|stage| format!("--target={stage}")))
        .chain(platform.iter().map(|platform| format!("--platform={platform}")))
        .chain(tags.iter().map(|tag| format!("--tag={tag}")))
        .collect()
}

/// Docker's output goes to standard error, since standard output may be JSON.
fn make(build: &Build, context: &BuildContext, tags: &[&str]) -> anyhow::Result<()> {
    let mut command = docker(&[]);
    command.stdout(io::stderr());
    let builder = builder();
    let (status, sent) = match builder {
        Builder::BuildKit => {
            let dir = tempfile::tempdir().context("cannot make a temporary folder")?;
            command.args(["buildx", "build", "--load"]).args(options(build, tags));
            command.arg("--file").arg(context.write_recipe(dir.path())?).arg(&build.context);
            // They differ each time, and no node would get them.
            command.env("BUILDX_NO_DEFAULT_ATTESTATIONS", "1");
            (start(&mut command)?.wait()?, Ok(()))
        }
        Builder::Classic => {
            command.args(["build", "--force-rm"]).args(options(build, tags));
            command.args(["--file", SENT_DOCKERFILE, "-"]).env("DOCKER_BUILDKIT", "0");
            let mut child = start(command.stdin(Stdio::piped()))?;
            let mut input = BufWriter::new(child.stdin.take().context("docker has no input")?);
            let sent = context.write_tar(&mut input);
            let has_left = |error: &anyhow::Error| {
                error
                    .downcast_ref()
                    .is_some_and(|it: &io::Error| it.kind() == io::ErrorKind::BrokenPipe)
            };
            if let Err(error) = &sent
                && !has_left(error)
            {
                // It must not build from a part of the context.
                let _ = child.kill();
                child.wait()?;
                return sent;
            }
            drop(input);
            (child.wait()?, sent)
        }
    };
    if status.success() { sent } else { Err(failure(build, builder)) }
}

fn failure(build: &Build, builder: Builder) -> anyhow::Error {
    let (own, failed) = (agent::docker::architecture(), "`docker build` failed, as it says above");
    let Some(wanted) = architecture(build).filter(|wanted| *wanted != own) else {
        return anyhow!(failed);
    };
    let advice = match builder {
        Builder::BuildKit => "a RUN needs emulation, or a buildx builder of that architecture",
        Builder::Classic => "it needs Docker's buildx",
    };
    anyhow!("{failed}. It builds for {wanted} and this machine is {own}, so {advice}")
}

fn save(tag: &str) -> anyhow::Result<SavedImage> {
    let mut child = start(docker(&["save", tag]).stdout(Stdio::piped()))?;
    let output = child.stdout.take().context("docker has no output")?;
    let mut output = BufReader::with_capacity(128 << 10, output);
    let image = SavedImage::read(&mut output, Origin::Built);
    if image.is_ok() {
        io::copy(&mut output, &mut io::sink())?;
    }
    drop(output);
    let status = child.wait()?;
    let image = image.context("cannot take the image from `docker save`")?;
    ensure!(status.success(), "`docker save` failed, as it says above");
    Ok(image)
}
