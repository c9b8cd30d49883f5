//! Tokio's broadcast channel.

use std::hint::black_box;

use tokio::sync::broadcast::{self, Receiver, Sender};

use crate::Payload;

#[unsafe(no_mangle)]
extern "C" fn broadcast_new(capacity: usize) -> Box<Sender<Payload>> {
    Box::new(broadcast::Sender::new(capacity))
}

#[unsafe(no_mangle)]
extern "C" fn broadcast_free(_: Box<Sender<Payload>>) {}

#[unsafe(no_mangle)]
extern "C" fn broadcast_subscribe(sender: &Sender<Payload>) -> Box<Receiver<Payload>> {
    Box::new(sender.subscribe())
}

#[unsafe(no_mangle)]
extern "C" fn broadcast_send(sender: &Sender<Payload>, messages: usize) {
    (0..messages).for_each(|_| _ = sender.send(black_box([b'x'; 64])).expect("a receiver lives"));
}

/// Waits for `messages` in one task, frees the receiver, and returns the length of their payloads.
#[unsafe(no_mangle)]
extern "C" fn broadcast_receive(mut receiver: Box<Receiver<Payload>>, messages: usize) -> usize {
    tokio::runtime::Builder::new_current_thread().build().expect("it needs no descriptor").block_on(async {
        let mut bytes = 0;
        for _ in 0..messages {
            bytes += black_box(receiver.recv().await.expect("there is room for all")).len();
        }
        bytes
    })
}
