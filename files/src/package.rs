//! Reads a Debian package of Tidewall, or the installed one, through dpkg's own programs.

use std::ffi::OsStr;
use std::io::Read;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};
use shared::base::digest::Digest;
use shared::base::text::{decode_lossy, printable, quoted};
use shared::base::units::Size;
use shared::wire::package::{MAX_PACKAGE_SIZE, PackageBuild};

const PROGRAM: &str = "/usr/bin/tidewall";
const INSTALLER: &str = "/usr/share/tidewall/installer";
const FIELDS: &str = "--showformat=${Package} ${Version} ${Architecture}";
/// What dpkg works out as it unpacks a package that brings no checksums, such as that of `tidewall up`.
const CHECKSUMS: &str = r#"dpkg-deb --fsys-tarfile "$1" |
    tar --extract --to-command='printf "%s  %s\n" "$(md5sum | cut -c 1-32)" "${TAR_FILENAME#./}"'"#;
const MOST_OUTPUT: Size = Size(4 << 20);
const MOST_SECONDS: &str = "25";

fn output_of(program: &str, arguments: &[&dyn AsRef<OsStr>]) -> anyhow::Result<String> {
    let mut complaints = tempfile::tempfile()?;
    let mut command = Command::new("timeout");
    command.args([MOST_SECONDS, program]).args(arguments).env("LC_ALL", "C");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(complaints.try_clone()?);
    let mut child = command.spawn().with_context(|| format!("cannot run {program}"))?;
    let mut printed = Vec::new();
    let read = child.stdout.take().map(|it| it.take(MOST_OUTPUT.0).read_to_end(&mut printed));
    let status = child.wait()?;
    read.transpose()?;
    ensure!((printed.len() as u64) < MOST_OUTPUT.0, "{program} prints over {MOST_OUTPUT} of it");
    if !status.success() {
        let mut said = Vec::new();
        std::io::Seek::rewind(&mut complaints)?;
        complaints.take(1024).read_to_end(&mut said)?;
        let first = decode_lossy(&said).lines().next().map(printable);
        anyhow::bail!(first.unwrap_or_else(|| format!("{program} ended with {status}")));
    }
    Ok(decode_lossy(&printed).into_owned())
}

fn build_of(
    fields: &str,
    checksums: impl FnOnce() -> anyhow::Result<String>,
) -> anyhow::Result<PackageBuild> {
    let mut fields = fields.split(' ');
    let mut next = || fields.next().unwrap_or_default();
    let name = next();
    ensure!(name == "tidewall", "it is the package {}, not tidewall", quoted(name));
    let (version, architecture) = (next().parse()?, next().parse()?);
    // Whatever dpkg makes of their order when it stores them.
    let checksums = checksums()?;
    let mut lines: Vec<_> = checksums.lines().collect();
    lines.sort_unstable();
    Ok(PackageBuild { version, architecture, files: Digest::of(lines.join("\n")) })
}

/// The one that this process runs from, if it has only just started. It blocks.
pub fn installed() -> anyhow::Result<PackageBuild> {
    let own = std::env::current_exe()?;
    ensure!(own == Path::new(PROGRAM), "it runs {}", own.display());
    let fields = output_of("dpkg-query", &[&"--show", &FIELDS, &"tidewall"])?;
    build_of(&fields, || output_of("dpkg-query", &[&"--control-show", &"tidewall", &"md5sums"]))
}

/// Fails unless it is a whole package of Tidewall that a fleet can go to. It blocks.
pub fn inspect(file: &Path) -> anyhow::Result<PackageBuild> {
    let size = Size(std::fs::metadata(file)?.len());
    ensure!(size <= MAX_PACKAGE_SIZE, "it is over the limit of {MAX_PACKAGE_SIZE}");
    // dpkg-deb names the file, which is called by its digest here.
    let explain = |what: &str, error: anyhow::Error| {
        let said = error.to_string().replace(&*file.to_string_lossy(), "the file");
        anyhow::anyhow!("{what}: {said}")
    };
    let fields = output_of("dpkg-deb", &[&"--show", &FIELDS, &file]);
    let build = build_of(&fields.map_err(|it| explain("it cannot be read", it))?, || {
        let checksums = output_of("dpkg-deb", &[&"--info", &file, &"md5sums"]);
        checksums
            .or_else(|_| output_of("sh", &[&"-c", &CHECKSUMS, &"sh", &file]))
            .map_err(|it| explain("it is damaged", it))
    })?;
    let contents = output_of("dpkg-deb", &[&"--contents", &file]);
    let contents = contents.map_err(|it| explain("it is damaged", it))?;
    let has = |path: &str| contents.lines().any(|line| line.ends_with(&path[1..]));
    ensure!(has(PROGRAM), "it has no {PROGRAM}");
    ensure!(has(INSTALLER), "it is of the first release, to which a fleet cannot go back");
    Ok(build)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use shared::wire::package::PackageVersion;

    use super::*;

    fn package(dir: &Path, name: &str, files: &[&str]) -> std::path::PathBuf {
        let root = tempfile::tempdir_in(dir).unwrap().keep();
        let control = format!("Package: {name}\nVersion: 1.2\nArchitecture: arm64\n");
        let listed = files.join("\n") + "\n";
        let noise: String = (0..4000).map(|it: u32| Digest::of(it.to_be_bytes()).hex()).collect();
        let own = [("DEBIAN/control", &control), ("DEBIAN/md5sums", &listed)];
        for (path, content) in own.into_iter().chain(files.iter().map(|it| (&it[1..], &noise))) {
            fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
            fs::write(root.join(path), content).unwrap();
        }
        let file = root.with_added_extension("deb");
        output_of("dpkg-deb", &[&"--nocheck", &"--build", &root, &file]).unwrap();
        file
    }

    #[test]
    fn only_a_whole_package_of_tidewall_with_an_installer_is_taken() {
        let dir = tempfile::tempdir().unwrap();
        let refusal = |file: &Path| format!("{:#}", inspect(file).unwrap_err());
        let good = package(dir.path(), "tidewall", &[PROGRAM, INSTALLER]);
        let build = inspect(&good).unwrap();
        assert_eq!((build.version.as_str(), build.architecture.as_str()), ("1.2", "arm64"));
        let other = package(dir.path(), "tidewall", &[PROGRAM, INSTALLER, "/more"]);
        assert_ne!(inspect(&other).unwrap(), build);

        let foreign = refusal(&package(dir.path(), "curl", &[PROGRAM, INSTALLER]));
        assert_eq!(foreign, "it is the package \"curl\", not tidewall");
        assert!(refusal(&package(dir.path(), "tidewall", &[PROGRAM])).contains("first release"));

        let whole = fs::read(&good).unwrap();
        let mut flipped = whole.clone();
        flipped[whole.len() / 2] ^= 1;
        for damaged in [&flipped[..], &whole[..whole.len() / 2]] {
            fs::write(&good, damaged).unwrap();
            assert!(refusal(&good).starts_with("it is damaged"), "{}", refusal(&good));
        }
        fs::write(&good, "[service.web]\ncommand = ['sleep', '1']\n").unwrap();
        assert!(refusal(&good).contains("'the file' is not a Debian"), "{}", refusal(&good));
        fs::File::create(&good).unwrap().set_len(MAX_PACKAGE_SIZE.0 + 1).unwrap();
        assert!(refusal(&good).contains("over the limit"));
    }

    #[test]
    fn versions_are_ordered_as_dpkg_orders_them() {
        let all = "0.9.0 0.10.0 0.10.0~rc1 0.10.0~~ 0.10.0+a 0.10.0a 0.10.0-0 0.10.0-2 0.10.0-10 \
                   0.010.0 0.10 1:0.1 0:0.10.0 1-1-1 99999999999999999999999";
        for a in all.split_whitespace() {
            for b in all.split_whitespace() {
                let theirs = Command::new("dpkg").args(["--compare-versions", a, "lt", b]).status();
                let ours = a.parse::<PackageVersion>().unwrap().is_older_than(&b.parse().unwrap());
                assert_eq!(ours, theirs.unwrap().success(), "{a} < {b}");
            }
        }
    }
}
