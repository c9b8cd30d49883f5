//! The table of commands, and the checks that every one of them passes first.

mod about;
mod command;
mod handshake;
mod pubsub;

use self::command::{Command, EXCERPT_BYTES, Outcome, Refusal, command, excerpt, is, wrong_arity};
use self::pubsub::{subscribe, unsubscribe};
use super::peer::Peer;
use super::request::Words;
use crate::routes::Kind::{Channel, Pattern};

static COMMANDS: &[Command] = &[
    command("publish", 3, pubsub::publish),
    command("subscribe", -2, |peer, names| subscribe(peer, "subscribe", Channel, names)).while_subscribed(),
    command("psubscribe", -2, |peer, names| subscribe(peer, "psubscribe", Pattern, names)).while_subscribed(),
    command("unsubscribe", -1, |peer, names| unsubscribe(peer, "unsubscribe", Channel, names)).while_subscribed(),
    command("punsubscribe", -1, |peer, names| unsubscribe(peer, "punsubscribe", Pattern, names)).while_subscribed(),
    command("ping", -1, handshake::ping).while_subscribed(),
    command("echo", 2, handshake::echo),
    command("hello", -1, handshake::hello).before_auth(),
    command("auth", -2, handshake::auth).before_auth(),
    command("select", 2, handshake::select),
    command("reset", 1, handshake::reset).before_auth().while_subscribed(),
    command("quit", -1, handshake::quit).before_auth().while_subscribed(),
    command("info", -1, about::info),
    command("pubsub", -2, |_, _| Err(wrong_arity("pubsub"))).with(PUBSUB),
    command("client", -2, |_, _| Err(wrong_arity("client"))).with(CLIENT),
    command("command", -1, |peer, names| about::command_info(peer, COMMANDS, names)).with(COMMAND),
];

static PUBSUB: &[Command] = &[
    command("pubsub|channels", -2, pubsub::channels),
    command("pubsub|numsub", -2, pubsub::numsub),
    command("pubsub|numpat", 2, pubsub::numpat),
    command("pubsub|help", 2, |peer, _| about::help(peer, PUBSUB)),
];

static CLIENT: &[Command] = &[
    command("client|id", 2, handshake::id),
    command("client|getname", 2, handshake::get_name),
    command("client|setname", 3, handshake::set_name),
    command("client|setinfo", 4, handshake::set_info),
    command("client|help", 2, |peer, _| about::help(peer, CLIENT)),
];

static COMMAND: &[Command] = &[
    command("command|count", 2, |peer, _| about::command_count(peer, COMMANDS)),
    command("command|info", -2, |peer, names| about::command_info(peer, COMMANDS, names)),
    command("command|docs", -2, about::command_docs),
    command("command|help", 2, |peer, _| about::help(peer, COMMAND)),
];

/// Runs one command, and writes its replies behind the messages that were published before it.
#[inline]
pub(super) fn run(peer: &mut Peer, words: Words<'_>) {
    if words.len() == 0 {
        return;
    }
    if let Err(reason) = peer.subscriptions.catch_up(&mut peer.output) {
        return peer.lose_mailbox(reason);
    }
    if let Err(Refusal(text)) = check_and_run(peer, words) {
        peer.output.error(&text);
    }
}

#[inline]
fn check_and_run(peer: &mut Peer, words: Words<'_>) -> Outcome {
    let (command, arguments) = find(words)?;
    let count = words.len() as i64;
    if count != command.arity && (command.arity > 0 || count < -command.arity) {
        return Err(wrong_arity(command.name));
    }
    if !peer.authenticated && !command.before_auth {
        return Err("NOAUTH Authentication required.".into());
    }
    if peer.in_subscribed_mode() && !command.while_subscribed {
        return Err(Refusal(format!(
            "ERR Can't execute '{}': only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / RESET are allowed in this \
             context",
            command.name
        )));
    }
    (command.run)(peer, arguments)
}

#[inline]
fn find(words: Words<'_>) -> Result<(&'static Command, Words<'_>), Refusal> {
    let command = COMMANDS.iter().find(|command| is(words.at(0), command.name)).ok_or_else(|| unknown(words))?;
    let Some(word) = words.get(1).filter(|_| !command.subcommands.is_empty()) else {
        return Ok((command, words.skip(1)));
    };
    match command.subcommands.iter().find(|subcommand| is(word, subcommand.own_name())) {
        Some(subcommand) => Ok((subcommand, words.skip(2))),
        None => Err(Refusal(format!(
            "ERR unknown subcommand '{}'. Try {} HELP.",
            excerpt(word, EXCERPT_BYTES),
            command.name.to_uppercase()
        ))),
    }
}

#[cold]
fn unknown(words: Words<'_>) -> Refusal {
    let mut shown = String::new();
    for word in words.skip(1).iter() {
        if shown.len() >= EXCERPT_BYTES {
            break;
        }
        shown += &format!("'{}' ", excerpt(word, EXCERPT_BYTES - shown.len()));
    }
    let name = excerpt(words.at(0), EXCERPT_BYTES);
    Refusal(format!("ERR unknown command '{name}', with args beginning with: {shown}"))
}
