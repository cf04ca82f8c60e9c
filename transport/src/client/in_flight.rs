//! Makes an HTTP call safe to drop when its thread ends.
//!
//! actix drops a thread's tasks outside their runtime. A call may then hand its connection back to
//! hyper's pool, which spawns a timer for it, and panics for want of a runtime.

use std::pin::Pin;

use reqwest::{RequestBuilder, Response};
use tokio::runtime::Handle;

struct InFlight<F> {
    call: Pin<Box<Option<F>>>,
    runtime: Handle,
}

impl<F> Drop for InFlight<F> {
    fn drop(&mut self) {
        let _entered = self.runtime.enter();
        self.call.set(None);
    }
}

#[expect(clippy::disallowed_methods, reason = "every other call goes through this one")]
pub async fn send(request: RequestBuilder) -> reqwest::Result<Response> {
    let call = request.send();
    let mut in_flight = InFlight { call: Box::pin(Some(call)), runtime: Handle::current() };
    in_flight.call.as_mut().as_pin_mut().expect("only dropping empties it").await
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;
    use std::task::Poll;

    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;

    #[test]
    fn a_call_whose_answer_has_just_come_can_be_dropped_outside_its_runtime() {
        crate::pki::tls::provider();
        let http = reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let (call, mut connection) = runtime.block_on(async {
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            let url = format!("http://{}/", listener.local_addr().unwrap());
            let mut call = Box::pin(send(http.get(url)));
            let asked = async {
                let (mut connection, _) = listener.accept().await.unwrap();
                assert!(connection.read(&mut [0; 1024]).await.unwrap() > 0);
                connection
            };
            let mut connection = tokio::select! {
                answer = &mut call => panic!("it ended unanswered: {answer:?}"),
                connection = asked => connection,
            };
            connection.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").await.unwrap();
            // The answer wakes this task, which leaves the call without polling it again.
            let mut was_woken = false;
            poll_fn(|_| {
                if std::mem::replace(&mut was_woken, true) {
                    Poll::Ready(())
                } else {
                    Poll::Pending
                }
            })
            .await;
            (call, connection)
        });

        drop(call);

        // The pool has taken the connection, so the next call comes on it.
        runtime.block_on(async {
            let url = format!("http://{}/", connection.local_addr().unwrap());
            let mut first = [0; 3];
            tokio::select! {
                answer = send(http.get(url)) => panic!("it was not reused: {answer:?}"),
                read = connection.read_exact(&mut first) => read.unwrap(),
            };
            assert_eq!(&first, b"GET");
        });
    }
}
