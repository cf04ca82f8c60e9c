//! An HTTP/1.1 client that does exactly what it is told, and never retries.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};

use crate::wait::PATIENCE;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Response {
    pub status: u16,
    pub head: String,
    pub body: String,
}

impl Response {
    pub fn header(&self, name: &str) -> Option<&str> {
        let mut headers = self.head.lines().filter_map(|line| line.split_once(": "));
        headers.find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value)
    }

    /// The workload answers with its version, service, slot and pid.
    pub fn word(&self, index: usize) -> &str {
        self.body.split_whitespace().nth(index).unwrap_or_default()
    }
}

pub struct Connection<S = TcpStream>(pub BufReader<S>);

pub fn connect(address: SocketAddr) -> io::Result<TcpStream> {
    assert!(address.ip().is_loopback(), "tests send traffic only to loopback");
    let stream = TcpStream::connect(address)?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    Ok(stream)
}

impl Connection {
    pub fn open(address: SocketAddr) -> io::Result<Self> {
        connect(address).map(Self::over)
    }
}

impl<S: Read + Write> Connection<S> {
    pub fn over(stream: S) -> Self {
        Self(BufReader::new(stream))
    }

    /// `headers` are whole lines.
    pub fn send(
        &mut self,
        method: &str,
        host: &str,
        path: &str,
        headers: &str,
        body: &str,
    ) -> io::Result<()> {
        let length = if body.is_empty() {
            String::new()
        } else {
            format!("content-length: {}\r\n", body.len())
        };
        let request =
            format!("{method} {path} HTTP/1.1\r\nhost: {host}\r\n{headers}{length}\r\n{body}");
        self.0.get_mut().write_all(request.as_bytes())
    }

    pub fn receive(&mut self) -> io::Result<Response> {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            if self.0.read_line(&mut head)? == 0 {
                return Err(io::Error::other("the connection closed without an answer"));
            }
        }
        let status = head.split(' ').nth(1).and_then(|status| status.parse().ok());
        let mut response = Response {
            status: status.ok_or(io::ErrorKind::InvalidData)?,
            head,
            body: String::new(),
        };
        let mut body =
            vec![0; response.header("content-length").and_then(|n| n.parse().ok()).unwrap_or(0)];
        self.0.read_exact(&mut body)?;
        if response.header("transfer-encoding") == Some("chunked") {
            body = self.chunks()?;
        }
        response.body = String::from_utf8_lossy(&body).into_owned();
        Ok(response)
    }

    fn chunks(&mut self) -> io::Result<Vec<u8>> {
        let mut body = Vec::new();
        loop {
            let mut line = String::new();
            self.0.read_line(&mut line)?;
            let size = usize::from_str_radix(line.trim(), 16).map_err(io::Error::other)?;
            let mut chunk = vec![0; size + "\r\n".len()];
            self.0.read_exact(&mut chunk)?;
            if size == 0 {
                return Ok(body);
            }
            body.extend(&chunk[..size]);
        }
    }

    pub fn request(
        &mut self,
        method: &str,
        host: &str,
        path: &str,
        body: &str,
    ) -> io::Result<Response> {
        self.send(method, host, path, "", body)?;
        self.receive()
    }
}

pub fn get(address: SocketAddr, host: &str, path: &str) -> io::Result<Response> {
    Connection::open(address)?.request("GET", host, path, "")
}
