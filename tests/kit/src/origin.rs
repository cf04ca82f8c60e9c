//! A web server inside the test's own process, to stand as an external server.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use rustls::{ServerConfig, ServerConnection, StreamOwned};

/// Answers each request with its name and the request's path.
pub struct Origin {
    pub address: SocketAddr,
    stop: Arc<AtomicBool>,
}

impl Origin {
    pub fn start(name: &str, tls: Option<Arc<ServerConfig>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        // Thousands of servers may point at one origin, and HAProxy checks them all at once.
        nix::sys::socket::listen(&listener, nix::sys::socket::Backlog::MAXCONN).unwrap();
        let origin = Self { address: listener.local_addr().unwrap(), stop: Arc::default() };
        let (stop, name) = (origin.stop.clone(), name.to_owned());
        thread::spawn(move || {
            for stream in
                listener.incoming().flatten().take_while(|_| !stop.load(Ordering::Relaxed))
            {
                let (name, tls, _) = (name.clone(), tls.clone(), stream.set_nodelay(true));
                thread::spawn(move || match tls {
                    Some(tls) => {
                        serve(&name, StreamOwned::new(ServerConnection::new(tls).unwrap(), stream))
                    }
                    None => serve(&name, stream),
                });
            }
        });
        origin
    }
}

impl Drop for Origin {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        let _ = TcpStream::connect(self.address);
    }
}

fn serve(name: &str, stream: impl Read + Write) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    loop {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            if stream.read_line(&mut head)? == 0 {
                return Ok(());
            }
        }
        let length =
            head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        io::copy(&mut stream.by_ref().take(length.unwrap_or(0)), &mut io::sink())?;
        let body = format!("{name} {}", head.split(' ').nth(1).unwrap_or_default());
        let answer = format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}", body.len());
        stream.get_mut().write_all(answer.as_bytes())?;
    }
}
