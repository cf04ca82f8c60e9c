//! The service that tests and benchmarks deploy. It has no signal handler, so SIGTERM kills it at
//! once, with whatever requests it holds. It uses only the standard library.
//!
//! Environment: `VERSION` starts each answer. `CRASH` is printed before an exit with status 3.
//! While the file named by `GATE` does not exist, `/healthz` answers 503. The file named by
//! `LOCK` is locked for as long as it runs; if it is locked already, `LOCK.twice` is made.
//! With `FAIL_EVERY=N`, each Nth request for `/` gets a 500. On `ECHO_PORT` it returns each datagram.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::path::Path;
use std::sync::RwLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{env, fs, process, thread};

static SICK: AtomicBool = AtomicBool::new(false);
static REQUEST_COUNT: AtomicU64 = AtomicU64::new(0);

fn var(name: &str) -> String {
    env::var(name).unwrap_or_default()
}

fn main() -> io::Result<()> {
    println!("{} is starting", var("VERSION"));
    if let Ok(last_words) = env::var("CRASH") {
        eprintln!("{last_words}");
        process::exit(3);
    }
    let lock = env::var("LOCK").ok().map(fs::File::create).transpose()?;
    if lock.as_ref().is_some_and(|lock| lock.try_lock().is_err()) {
        fs::write(var("LOCK") + ".twice", "")?;
    }
    if let Ok(port) = env::var("ECHO_PORT") {
        let (socket, mut datagram) =
            (UdpSocket::bind(format!("{}:{port}", var("HOST")))?, [0; 512]);
        thread::spawn(move || {
            while let Ok((length, sender)) = socket.recv_from(&mut datagram) {
                let _ = socket.send_to(&datagram[..length], sender);
            }
        });
    }
    for stream in TcpListener::bind(format!("{}:{}", var("HOST"), var("PORT")))?.incoming() {
        let stream = stream?;
        // At a limit on threads, it drops the connection and lives on.
        let _ = thread::Builder::new().spawn(move || serve(&stream));
    }
    Ok(())
}

fn serve(mut stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let mut reader = BufReader::new(stream);
    loop {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            if reader.read_line(&mut head)? == 0 {
                return Ok(());
            }
        }
        let header = |name: &str| {
            let mut headers = head.lines().filter_map(|line| line.split_once(": "));
            headers.find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value)
        };
        let length = header("content-length").and_then(|length| length.parse().ok()).unwrap_or(0);
        io::copy(&mut reader.by_ref().take(length), &mut io::sink())?;
        if header("upgrade").is_some() {
            // The answer to the key in the example of RFC 6455.
            stream.write_all(
                b"HTTP/1.1 101 Switching Protocols\r\nupgrade: websocket\r\nconnection: upgrade\r\n\
                  sec-websocket-accept: s3pPLMBiTxaQ9kYGzzhZRbK+xOo=\r\n\r\n",
            )?;
            return io::copy(&mut reader, &mut stream).map(drop);
        }
        // The headers go now, and the body once the caller has removed the file.
        if let Some(file) =
            head.split(' ').nth(1).and_then(|target| target.strip_prefix("/late-body?"))
        {
            let body = format!("{} {}", var("VERSION"), var("TIDEWALL_SERVICE"));
            stream.write_all(
                format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n", body.len()).as_bytes(),
            )?;
            await_removal(file);
            stream.write_all(body.as_bytes())?;
            continue;
        }
        let Some((status, body)) = answer(&head)? else { return Ok(()) };
        let answer = format!("HTTP/1.1 {status}\r\ncontent-length: {}\r\n\r\n{body}", body.len());
        stream.write_all(answer.as_bytes())?;
        if header("connection") == Some("close") {
            return Ok(());
        }
    }
}

fn await_removal(file: &str) {
    while Path::new(file).exists() {
        thread::sleep(Duration::from_millis(5));
    }
}

fn is_nth_request(n: u64) -> bool {
    REQUEST_COUNT.fetch_add(1, Ordering::Relaxed).is_multiple_of(n)
}

/// As a POST, which no proxy repeats.
fn call(target: &str) -> io::Result<String> {
    let (service, path) = target.split_once('/').unwrap_or((target, ""));
    let address =
        format!("{}:{}", var(&format!("{service}_HOST")), var(&format!("{service}_PORT")));
    let (mut stream, mut answer) = (TcpStream::connect(&address)?, String::new());
    let request = format!("POST /{path} HTTP/1.1\r\nhost: {address}\r\nconnection: close\r\n\r\n");
    stream.write_all(request.as_bytes())?;
    stream.read_to_string(&mut answer)?;
    match answer.split_once("\r\n\r\n") {
        Some((head, body)) if head.starts_with("HTTP/1.1 200") => Ok(body.into()),
        _ => Err(io::Error::other(answer)),
    }
}

/// `None` hangs up without an answer.
fn answer(head: &str) -> io::Result<Option<(&'static str, String)>> {
    let target = head.split(' ').nth(1).unwrap_or("/");
    let (path, argument) = target.split_once('?').unwrap_or((target, ""));
    let identity = || {
        let (version, service, slot) =
            (var("VERSION"), var("TIDEWALL_SERVICE"), var("TIDEWALL_SLOT"));
        format!("{version} {service} {slot} {}", process::id())
    };
    match path {
        "/healthz" => {
            let closed = env::var("GATE").is_ok_and(|gate| !Path::new(&gate).exists());
            if closed || SICK.load(Ordering::Relaxed) {
                return Ok(Some(("503 Service Unavailable", String::new())));
            }
        }
        "/slow" => thread::sleep(Duration::from_millis(argument.parse().unwrap_or(1000))),
        // Makes the file, and answers once the caller has removed it.
        "/hold" => {
            fs::write(argument, process::id().to_string())?;
            await_removal(argument);
        }
        "/hang-up" => {
            fs::OpenOptions::new().create(true).append(true).open(argument)?.write_all(b"x")?;
            return Ok(None);
        }
        // `/receipt?7,100` adds the line `7` to the file named by `RECEIPTS`, and takes 100 ms.
        "/receipt" => {
            let (number, time) = argument.split_once(',').unwrap_or((argument, "0"));
            let mut file =
                fs::OpenOptions::new().create(true).append(true).open(var("RECEIPTS"))?;
            file.write_all(format!("{number}\n").as_bytes())?;
            thread::sleep(Duration::from_millis(time.parse().unwrap_or(0)));
        }
        "/sick" => SICK.store(true, Ordering::Relaxed),
        "/flood" => (0..200_000).for_each(|line| println!("{line:0100}")),
        // Adds one to the count in that file.
        "/count" => {
            let count = fs::read_to_string(argument).map_or(0, |text| text.len()) + 1;
            fs::write(argument, "x".repeat(count))?;
            return Ok(Some(("200 OK", count.to_string())));
        }
        "/allocate" => {
            let mebibytes: usize = argument.parse().unwrap_or(0);
            std::hint::black_box(vec![1_u8; mebibytes << 20]);
        }
        // Answers how many of that many threads could run at once.
        "/threads" => {
            let gate = RwLock::new(());
            let started = thread::scope(|scope| {
                let _closed = gate.write();
                let start = |_: &usize| {
                    thread::Builder::new().spawn_scoped(scope, || drop(gate.read())).is_ok()
                };
                (0..argument.parse().unwrap_or(0)).take_while(start).count()
            });
            return Ok(Some(("200 OK", started.to_string())));
        }
        "/" if var("FAIL_EVERY").parse().is_ok_and(is_nth_request) => {
            return Ok(Some(("500 Internal Server Error", identity())));
        }
        "/spin" => {
            let end = Instant::now() + Duration::from_millis(argument.parse().unwrap_or(0));
            while Instant::now() < end {}
        }
        "/read" => return Ok(Some(("200 OK", fs::read_to_string(argument).unwrap_or_default()))),
        "/print" => println!("{}", var(argument)),
        // `/call?API/slow?5` passes `/slow?5` on to the service that it uses as `API`.
        "/call" => {
            let failed = |error: io::Error| ("502 Bad Gateway", error.to_string());
            return Ok(Some(call(argument).map_or_else(failed, |body| ("200 OK", body))));
        }
        "/env" => return Ok(Some(("200 OK", var(argument)))),
        _ if argument == "echo" => return Ok(Some(("200 OK", format!("{}\n{head}", identity())))),
        _ => {}
    }
    Ok(Some(("200 OK", identity())))
}
