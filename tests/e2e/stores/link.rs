//! A relay to one member of etcd, which can lose a transaction or its answer.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, Weak};
use std::thread;

pub enum Fate {
    Delivered,
    /// It is kept, and can be delivered late.
    Lost,
    AnswerLost,
}

struct State {
    /// For each transaction that writes a head, by its number from 0.
    fate: Box<dyn FnMut(usize) -> Fate + Send>,
    count: usize,
    lost: Vec<Vec<u8>>,
}

pub struct Link {
    address: SocketAddr,
    member: SocketAddr,
    state: Arc<Mutex<State>>,
}

/// Returns the answer.
fn exchange(member: SocketAddr, request: &[u8]) -> io::Result<Vec<u8>> {
    let (mut stream, mut answer) = (kit::http::connect(member)?, Vec::new());
    stream.write_all(request)?;
    stream.read_to_end(&mut answer).map(|_| answer)
}

fn serve(caller: &TcpStream, member: SocketAddr, state: &Mutex<State>) -> io::Result<()> {
    let (mut reader, mut head) = (BufReader::new(caller), String::new());
    while reader.read_line(&mut head)? > 2 {}
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body)?;
    let request =
        [head.replacen("\r\n", "\r\nconnection: close\r\n", 1).as_bytes(), &body].concat();
    let mut state = state.lock().unwrap();
    let mut fate = Fate::Delivered;
    if String::from_utf8_lossy(&body).contains("request_put") {
        let number = state.count;
        (fate, state.count) = ((state.fate)(number), number + 1);
    }
    match fate {
        Fate::Delivered => reader.get_mut().write_all(&exchange(member, &request)?)?,
        Fate::Lost => state.lost.push(request),
        Fate::AnswerLost => drop(exchange(member, &request)?),
    }
    Ok(())
}

impl Link {
    pub fn to(url: &str, fate: impl FnMut(usize) -> Fate + Send + 'static) -> Self {
        let member = url.trim_start_matches("http://").parse().unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state =
            Arc::new(Mutex::new(State { fate: Box::new(fate), count: 0, lost: Vec::new() }));
        let (address, weak) = (listener.local_addr().unwrap(), Arc::downgrade(&state));
        thread::spawn(move || {
            for caller in listener.incoming().flatten() {
                let Some(state) = Weak::upgrade(&weak) else { return };
                let _ = serve(&caller, member, &state);
            }
        });
        Self { address, member, state }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn count(&self) -> usize {
        self.state.lock().unwrap().count
    }

    /// Returns how many there were.
    pub fn deliver_late(&self) -> usize {
        let lost = std::mem::take(&mut self.state.lock().unwrap().lost);
        for request in lost.iter() {
            exchange(self.member, request).unwrap();
        }
        lost.len()
    }
}

impl Drop for Link {
    /// Wakes the thread, which then finds that the state has gone.
    fn drop(&mut self) {
        let idle = State { fate: Box::new(|_| Fate::Lost), count: 0, lost: Vec::new() };
        self.state = Arc::new(Mutex::new(idle));
        let _ = TcpStream::connect(self.address);
    }
}
