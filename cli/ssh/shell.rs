//! One connection to a host, with a root shell that takes scripts and files on its standard input.
//!
//! So nothing that a script holds is on any command line, and sudo asks once. Each answer ends with
//! a random mark, which sets it apart from banners and from whatever a login prints.

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use console::Term;
use shared::base::text::printable;
use shared::base::units::Period;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdin, ChildStdout};
use tokio::time::timeout;

use super::{Complaints, Config, Destination, cause, has_terminal};
use crate::output::complain;

const MAX_ANSWER_BYTES: u64 = 256 << 20;
const ANSWER: Period = Period::seconds(60);
/// Someone may be looking for a password.
const LOGIN_AT_A_TERMINAL: Period = Period::seconds(600);
/// After this, a login may be waiting for something that its banner asks for.
const QUIET_LOGIN: Duration = Duration::from_secs(3);
/// ssh may hold megabytes that a slow line has yet to carry.
const LAST_OF_A_FILE: Period = Period::seconds(600);
const CHUNK_BYTES: usize = 256 << 10;

pub struct Shell {
    _ssh: Child,
    input: ChildStdin,
    output: BufReader<ChildStdout>,
    complaints: Complaints,
    mark: String,
    /// An answer is still due, and would be taken for the next one.
    is_out_of_step: bool,
    /// The address and port at which the host was reached, as it sees them.
    pub reached_at: Option<SocketAddr>,
    /// The same, as this machine sees them.
    pub dialled: Option<SocketAddr>,
}

pub struct Answer {
    pub is_ok: bool,
    /// Its standard output and error together.
    pub text: String,
}

/// One word for `sh`, whatever it holds.
pub fn word(text: impl ToString) -> String {
    format!("'{}'", text.to_string().replace('\'', r"'\''"))
}

/// Asks for sudo's passwords. One host's goes to another only if the user says so.
#[derive(Default)]
pub struct Passwords {
    last: std::cell::RefCell<Option<String>>,
}

impl Passwords {
    fn ask(&self, host: &Destination, is_again: bool) -> anyhow::Result<String> {
        let terminal = Term::stderr();
        ensure!(
            has_terminal() && terminal.is_term(),
            "sudo wants a password there, and there is no terminal to ask on"
        );
        let last = self.last.take().filter(|_| !is_again);
        let sorry = if is_again { "That was wrong. " } else { "" };
        let offer = if last.is_some() { " (Enter for the same)" } else { "" };
        terminal.write_str(&format!("{sorry}Password for sudo on {host}{offer}: "))?;
        let typed = terminal.read_secure_line()?;
        let password = last.filter(|_| typed.is_empty()).unwrap_or(typed);
        self.last.replace(Some(password.clone()));
        Ok(password)
    }
}

impl Shell {
    pub async fn open(host: &Destination, passwords: &Passwords) -> anyhow::Result<Self> {
        let config = Config::of(host)?;
        let mark = format!("tidewall-{:016x}", files::random::random_bits());
        let script = format!("echo {mark} $SSH_CONNECTION; exec sh 2>&1");
        let mut command = config.command(&["-oClearAllForwardings=yes".into()], &script);
        let complaints = Complaints::of(&mut command)?;
        let ssh = tokio::process::Command::from(command).kill_on_drop(true).spawn();
        let mut ssh = ssh.context("cannot run ssh")?;
        let mut shell = Self {
            input: ssh.stdin.take().expect("it is piped"),
            output: BufReader::new(ssh.stdout.take().expect("it is piped")),
            _ssh: ssh,
            complaints,
            mark,
            is_out_of_step: false,
            reached_at: None,
            dialled: None,
        };
        let connection = shell.await_login().await?;
        if let [_, _, address, port] = connection.split(' ').collect::<Vec<_>>()[..] {
            shell.reached_at =
                address.parse().ok().zip(port.parse().ok()).map(|(address, port)| {
                    SocketAddr::new(std::net::IpAddr::to_canonical(&address), port)
                });
        }
        shell.dialled = config.dialled();
        shell.become_root(host, passwords).await?;
        Ok(shell)
    }

    async fn await_login(&mut self) -> anyhow::Result<String> {
        if !has_terminal() {
            return Ok(self.receive(ANSWER).await?.1);
        }
        if timeout(QUIET_LOGIN, self.output.fill_buf()).await.is_err() {
            self.complaints.text().lines().for_each(|line| complain(printable(line)));
        }
        Ok(self.receive(LOGIN_AT_A_TERMINAL).await?.1)
    }

    async fn become_root(
        &mut self,
        host: &Destination,
        passwords: &Passwords,
    ) -> anyhow::Result<()> {
        let mark = &self.mark;
        // If sudo fails, the shell must end, or it would run the password as a command.
        let script = format!(
            "if [ \"$(id -u)\" = 0 ]; then echo {mark} root; else \
             sudo -S -p '{mark} password\n' sh -c 'echo {mark} root; exec sh'; \
             echo {mark} refused; exit; fi"
        );
        self.send_line(&script).await?;
        let mut has_asked = false;
        loop {
            let (said, state) = self.receive(ANSWER).await?;
            match state.as_str() {
                "root" => break,
                "password" => {
                    let password = passwords.ask(host, std::mem::replace(&mut has_asked, true))?;
                    self.send_line(&password).await?;
                }
                _ => bail!("this user is not root, and cannot become it: {}", cause(&said)),
            }
        }
        // The traps make it clean up also when the connection breaks.
        self.send_line(
            "export LC_ALL=C PATH=/usr/sbin:/usr/bin:/sbin:/bin; umask 022; cd /; \
             unset TIDEWALL_CONFIG TIDEWALL_CONTEXT; trap exit HUP PIPE TERM",
        )
        .await
    }

    async fn send(&mut self, bytes: &[u8]) -> anyhow::Result<()> {
        match timeout(ANSWER.duration(), self.input.write_all(bytes)).await {
            Ok(Ok(())) => Ok(()),
            Ok(Err(error)) => Err(self.receive(ANSWER).await.err().unwrap_or(error.into())),
            Err(_) => bail!("it took no data for {ANSWER}"),
        }
    }

    async fn send_line(&mut self, line: &str) -> anyhow::Result<()> {
        self.send(format!("{line}\n").as_bytes()).await
    }

    /// What comes before the next mark, and the rest of that line.
    async fn receive(&mut self, limit: Period) -> anyhow::Result<(String, String)> {
        let mut output = (&mut self.output).take(MAX_ANSWER_BYTES);
        let mut said = String::new();
        let read = async {
            let mut line = Vec::new();
            while output.read_until(b'\n', &mut line).await.is_ok_and(|count| count > 0) {
                let text = String::from_utf8_lossy(&line);
                if let Some((before, after)) = text.split_once(&self.mark) {
                    said += before;
                    return Some(after.trim().to_owned());
                }
                said += &text;
                line.clear();
            }
            None
        };
        match timeout(limit.duration(), read).await {
            Ok(Some(rest)) => Ok((said, rest)),
            Ok(None) if said.trim().is_empty() => bail!("{}", cause(&self.complaints.text())),
            Ok(None) => bail!("the connection ended, after: {}", cause(&said)),
            Err(_) => Err(anyhow!("it did not answer within {limit}")),
        }
    }

    fn begin(&mut self) -> anyhow::Result<()> {
        ensure!(!std::mem::replace(&mut self.is_out_of_step, true), "the connection has broken");
        Ok(())
    }

    /// The script stops at its first failure. It runs to its end if the connection breaks, since
    /// only the shell writes to that.
    pub async fn run(&mut self, script: &str, limit: Period) -> anyhow::Result<Answer> {
        self.begin()?;
        let (script, mark) = (word(script), &self.mark);
        let line = format!(
            "said=$(exec 2>&1 </dev/null; set -e; eval {script}); \
             printf '%s\\n{mark} %s\\n' \"$said\" $?"
        );
        self.send_line(&line).await?;
        let (text, status) = self.receive(limit).await?;
        self.is_out_of_step = false;
        Ok(Answer { is_ok: status == "0", text })
    }

    /// Later scripts find it as `$sent/NAME`, until the connection ends. `on_sent` gets a percentage.
    pub async fn send_file(
        &mut self,
        path: &Path,
        name: &str,
        on_sent: impl Fn(u64),
    ) -> anyhow::Result<()> {
        let unreadable = || format!("cannot read {}", path.display());
        let file = tokio::fs::File::open(path).await.with_context(unreadable)?;
        let (size, name, mark) = (file.metadata().await?.len(), word(name), &self.mark);
        // On any failure the shell must end, or it would run the rest of the file as commands.
        let line = format!(
            "sent=$(mktemp -d /var/tmp/tidewall-up.XXXXXX) && trap 'rm -rf \"$sent\"' EXIT && \
             chmod 755 \"$sent\" && echo {mark} && head -c {size} >\"$sent\"/{name} && echo {mark} || exit"
        );
        self.begin()?;
        self.send_line(&line).await?;
        self.receive(ANSWER).await?;
        let (mut file, mut chunk, mut done) = (file.take(size), vec![0; CHUNK_BYTES], 0);
        while done < size {
            let count = file.read(&mut chunk).await.with_context(unreadable)?;
            ensure!(count > 0, "{} has changed", path.display());
            self.send(&chunk[..count]).await?;
            done += count as u64;
            on_sent(100 * done / size);
        }
        self.receive(LAST_OF_A_FILE).await?;
        self.is_out_of_step = false;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_word_stays_text() {
        for text in ["", "it's", "$(exit 3) `a` \\ \" ; \n *", "''"] {
            let script = format!("printf %s {}", super::word(text));
            let output = std::process::Command::new("sh").args(["-c", &script]).output().unwrap();
            assert_eq!(String::from_utf8(output.stdout).unwrap(), text);
        }
    }
}
