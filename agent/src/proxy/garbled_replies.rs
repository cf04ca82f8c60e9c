//! Everything that reads HAProxy's replies, against a socket that garbles them.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;

use kit::mutation::{feed, feed_text};
use planner::proxy::render::{Renderer, Site};
use shared::base::proxy_text::FileName;
use shared::haproxy::op::ServerRef;
use shared::haproxy::render::Render;
use shared::haproxy::{ADMIN_SOCKET, crt_list};

use super::master::{self, MASTER_SOCKET, Processes};
use super::session::{REPLY_TIMEOUT, Session, Sockets};
use super::survey::Scope;
use super::traffic::TrafficWatch;
use super::worker::Worker;

/// The replies to commands that begin so, each after a form feed.
const COMMANDS: [&str; 5] = ["show info", "show stat", "show servers", "show map ", "show map"];

fn replies() -> String {
    let (backend, map) = ("svc.", "routes.map".parse::<FileName>());
    let row = |server| format!("{backend}web,{server},1,1,1,1,1,1,UP,L7OK,200\n");
    [
        "Version: 3.4.7\nPid: 7\nStopping: 0\nStart_time_sec: 1.5".into(),
        "# pxname,svname,qcur,scur,stot,hrsp_5xx,eresp,econ,status,check_status,check_code\n"
            .to_owned()
            + &row("00000000000a")
            + &row("00000000000b"),
        format!(
            "1\n# be_id\n3 {backend}web 1 00000000000a 127.0.0.1 2 0 1 1 9 6 3 4 6 0 0 0 - 20000 -"
        ),
        format!("0x1 web.test/ {backend}web"),
        format!("# id (file) description\n1 ({}) pattern loaded", map.unwrap().path()),
    ]
    .join("\x0c")
}

fn answer(mut stream: &UnixStream, replies: &[u8]) -> std::io::Result<()> {
    for command in BufReader::new(stream).lines() {
        let command = command?;
        let index = COMMANDS.iter().position(|start| command.starts_with(start));
        let reply = index.and_then(|index| replies.split(|byte| *byte == 0x0c).nth(index));
        stream.write_all(&[reply.unwrap_or_default(), b"\n> "].concat())?;
    }
    Ok(())
}

async fn read_everything(dir: &Path, render: &Render) -> anyhow::Result<()> {
    let session = &mut Session::open(&Sockets::new(dir)?).await?;
    let mut worker = Worker::read(session).await?;
    let backend = "svc.web".parse()?;
    let at = ServerRef { backend, server: "00000000000a".parse()? };
    worker.admissions.await_check(&at);
    worker.removals.drain(&at);
    worker.settle(session, render).await?;
    worker.differences(session, render, &Scope::default()).await?;
    let tunables = super::tunables::Tunables::read(session).await?;
    tunables.restore(session).await?;
    super::server_settings::ServerSettings::default().restore(session, render).await?;
    TrafficWatch::default().sample(session, render, 0).await?;
    super::counters::read(dir, &["web".parse()?], &[]).await.map(drop)
}

#[test]
fn any_reply_of_a_worker_gives_an_error_or_a_reading() {
    let (dir, system) = (tempfile::tempdir().unwrap(), actix::System::new());
    let listener = UnixListener::bind(dir.path().join(ADMIN_SOCKET)).unwrap();
    let present = Arc::new(std::sync::Mutex::new(Vec::new()));
    let served = present.clone();
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let replies = served.lock().unwrap().clone();
            std::thread::spawn(move || answer(&stream, &replies));
        }
    });
    let render = Renderer::default().render(Site { out_of_service: true, ..Site::default() });
    feed(&[replies()], 1500, |replies| {
        *present.lock().unwrap() = replies.to_vec();
        system.block_on(read_everything(dir.path(), &render)).is_ok()
    });
}

#[test]
fn any_listing_gives_an_error_or_a_reading() {
    let processes =
        "#<PID> <type>\n10 master 3 [failed: 0] 0d00h00m09s 3.4.7\n50 worker 0 0d 3.4.7\n";
    feed_text(&[processes], 3000, |listing| Processes::parse(listing).is_some());
    let streams = "0x1: src=10.0.0.1:5 fe=http be=svc.web srv=a rq[f=0h,an=00h,ax=]\n0x2: fe=GLOBAL be=<NONE> srv=<none>\n";
    feed_text(&[streams], 3000, |listing| super::streams::parse(listing).is_some());
    let name: FileName = "sites.crt-list".parse().unwrap();
    let certificate = "a.pem".parse::<FileName>().unwrap().path();
    let list = format!("{certificate} a.test *.b.test\n");
    feed_text(&[&list], 3000, |present| crt_list::edits(&name, present, &list).is_some());
}

#[test]
fn a_reply_without_end_is_given_up_at_the_limit() {
    let dir = tempfile::tempdir().unwrap();
    for name in [ADMIN_SOCKET, MASTER_SOCKET] {
        let listener = UnixListener::bind(dir.path().join(name)).unwrap();
        std::thread::spawn(move || {
            std::io::copy(&mut std::io::repeat(b'x'), &mut listener.accept()?.0)
        });
    }
    actix::System::new().block_on(async {
        let sockets = Sockets::new(dir.path()).unwrap();
        let of_worker = Session::open(&sockets).await.map(drop);
        let of_master = master::ask(&sockets, "show proc", REPLY_TIMEOUT).await.map(drop);
        for error in [of_worker, of_master].map(Result::unwrap_err) {
            assert!(error.to_string().contains("reply is over"), "{error:#}");
        }
    });
}
