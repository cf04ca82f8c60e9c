//! A small HTTP server on loopback that answers as a test tells it to.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

#[derive(Debug, Clone, Default)]
pub struct Seen {
    /// Such as "GET /path".
    pub line: String,
    pub headers: BTreeMap<String, String>,
    pub form: BTreeMap<String, String>,
}

impl Seen {
    pub fn action(&self) -> &str {
        self.form.get("Action").map_or("", String::as_str)
    }

    /// The id of the key that signed it.
    pub fn key(&self) -> &str {
        let (_, scope) = self.headers["authorization"].split_once("Credential=").unwrap();
        scope.split('/').next().unwrap()
    }
}

#[derive(Clone)]
pub enum Reply {
    Http { status: u16, headers: String, body: String },
    HangUp,
    Never,
}

impl Reply {
    pub fn new(status: u16, body: impl Into<String>) -> Self {
        Self::Http { status, headers: String::new(), body: body.into() }
    }

    pub fn with_header(mut self, header: &str) -> Self {
        if let Self::Http { headers, .. } = &mut self {
            *headers += &format!("{header}\r\n");
        }
        self
    }
}

/// It ends with the test's runtime.
pub struct Fake {
    pub url: String,
    seen: Arc<Mutex<Vec<Seen>>>,
}

impl Fake {
    pub async fn start(mut answer: impl FnMut(&Seen) -> Reply + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let seen = Arc::new(Mutex::new(Vec::new()));
        let log = seen.clone();
        tokio::spawn(async move {
            let mut unanswered = Vec::new();
            while let Ok((mut stream, _)) = listener.accept().await {
                let Some(request) = read_request(&mut stream).await else { continue };
                let reply = answer(&request);
                log.lock().unwrap().push(request);
                match reply {
                    Reply::Http { status, headers, body } => {
                        let length = body.len();
                        let whole = format!(
                            "HTTP/1.1 {status} X\r\n{headers}content-length: {length}\r\n\
                             connection: close\r\n\r\n{body}"
                        );
                        let _ = stream.write_all(whole.as_bytes()).await;
                    }
                    Reply::HangUp => {}
                    Reply::Never => unanswered.push(stream),
                }
            }
        });
        Self { url, seen }
    }

    pub fn seen(&self) -> Vec<Seen> {
        self.seen.lock().unwrap().clone()
    }

    pub fn count(&self, action: &str) -> usize {
        self.seen().iter().filter(|seen| seen.action() == action).count()
    }
}

async fn read_request(stream: &mut TcpStream) -> Option<Seen> {
    let mut lines = BufReader::new(stream).lines();
    let line = lines.next_line().await.ok()??.rsplit_once(' ')?.0.to_owned();
    let mut seen = Seen { line, ..Seen::default() };
    while let Some((name, value)) = lines.next_line().await.ok()??.split_once(": ") {
        seen.headers.insert(name.to_lowercase(), value.to_owned());
    }
    let length = seen.headers.get("content-length").map_or(Ok(0), |text| text.parse()).ok()?;
    let mut body = vec![0; length];
    lines.into_inner().read_exact(&mut body).await.ok()?;
    seen.form = form_urlencoded::parse(&body).into_owned().collect();
    Some(seen)
}
