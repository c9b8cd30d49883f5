//! Serves a broker over Redis's wire protocol.
