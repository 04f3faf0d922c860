// Find and verify the library in an artifact's tar. docs/formats.md has the layout.
#include "internal.h"

#include <errno.h>
#include <fcntl.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define BLOCK 512
#define MOST_HEADERS 128

enum { MANIFEST, LIBRARY, CHECKSUMS, MEMBERS };
static const char* const NAMES[MEMBERS] = {"manifest.json", "model.so", "SHA256SUMS"};
static const int64_t MOST_BYTES[MEMBERS] = {64 << 20, INT64_C(64) << 30, 4096};

typedef struct {
  char name[100], unused[24], size[12], unused_too[20], type, link[100], magic[5], rest[250];
} Header;

// Octal text or, from 8 GiB on, a flag and then big-endian bytes.
static int64_t size_in(const Header* header) {
  char text[sizeof header->size + 1] = "";
  memcpy(text, header->size, sizeof header->size);
  if (!(text[0] & 0x80)) return strtoll(text, NULL, 8);
  int64_t size = 0;
  for (size_t i = 5; i < sizeof header->size; ++i) size = size << 8 | (unsigned char)text[i];
  return size;
}

static const char* find_members(const Archive* archive, Span* members) {
  const char* damaged = "it is truncated, damaged or not an uncompressed tar. `tvmc compile` makes one from a model";
  Header header;
  int64_t offset = 0;
  for (int count = 0; count < MOST_HEADERS; ++count) {
    const ssize_t length = pread(archive->file, &header, BLOCK, offset);
    if (length < 0) return strerror(errno);
    if (length < BLOCK || memcmp(header.magic, "ustar", sizeof header.magic)) break;
    const Span span = {offset + BLOCK, size_in(&header)};
    if (span.size < 0 || span.size > archive->status.st_size - span.offset) return damaged;
    const char* name = header.name + (strncmp(header.name, "./", 2) ? 0 : 2);
    for (int i = 0; i < MEMBERS; ++i) {
      if (header.type != '0' || strncmp(name, NAMES[i], sizeof header.name - 2)) continue;
      if (span.size > MOST_BYTES[i]) return "one of its members is over the limit of size";
      members[i] = span;
    }
    offset = span.offset + (span.size + BLOCK - 1) / BLOCK * BLOCK;
  }
  return members[MANIFEST].size && members[LIBRARY].size && members[CHECKSUMS].size ? NULL : damaged;
}

// The text is empty if the bytes cannot be read.
static void digest(int file, Span span, char* text) {
  unsigned char chunk[1 << 15], sum[DIGEST_TEXT / 2];
  EVP_MD_CTX* context = EVP_MD_CTX_new();
  bool is_whole = context && EVP_DigestInit_ex(context, EVP_sha256(), NULL);
  for (ssize_t length; is_whole && span.size; span.offset += length, span.size -= length) {
    length = pread(file, chunk, span.size < (int64_t)sizeof chunk ? (size_t)span.size : sizeof chunk, span.offset);
    is_whole = length > 0 && EVP_DigestUpdate(context, chunk, length);
  }
  is_whole = is_whole && EVP_DigestFinal_ex(context, sum, NULL);
  *text = 0;
  for (size_t i = 0; is_whole && i < sizeof sum; ++i) sprintf(text + 2 * i, "%02x", sum[i]);
  EVP_MD_CTX_free(context);
}

static const char* verify(Archive* archive, const Span* members) {
  char manifest[DIGEST_TEXT], expected[256], found[sizeof expected];
  digest(archive->file, members[MANIFEST], manifest);
  digest(archive->file, members[LIBRARY], archive->checksum);
  const int length =
      sprintf(expected, "%s  %s\n%s  %s\n", manifest, NAMES[MANIFEST], archive->checksum, NAMES[LIBRARY]);
  const bool matches = members[CHECKSUMS].size == length &&
                       pread(archive->file, found, length, members[CHECKSUMS].offset) == length &&
                       !memcmp(found, expected, length);
  return matches ? NULL : "its checksum does not match, so it is damaged. Copy or compile it again";
}

static const char* split_library(Archive* archive, Span library) {
  Footer footer;
  const int64_t end = library.size - (int64_t)sizeof footer;
  if (end < 0 || pread(archive->file, &footer, sizeof footer, library.offset + end) != sizeof footer ||
      memcmp(footer.magic, FOOTER_MAGIC, sizeof footer.magic) || footer.weights_offset < 0 ||
      footer.weights_offset > end) {
    return "it is not of format 2, which this C API reads. Compile the model again with the same release";
  }
  archive->library = library;
  archive->code = (Span){library.offset, footer.weights_offset};
  archive->weights = (Span){library.offset + footer.weights_offset, end - footer.weights_offset};
  return NULL;
}

BridgeStatus bridge_read_archive(const char* path, Archive* archive) {
  Span members[MEMBERS] = {0};
  archive->file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  const char* problem = archive->file < 0 || fstat(archive->file, &archive->status) ? strerror(errno) : NULL;
  if (!problem) problem = find_members(archive, members);
  if (!problem) problem = verify(archive, members);
  if (!problem) problem = split_library(archive, members[LIBRARY]);
  return problem ? bridge_fail(BRIDGE_ARTIFACT_ERROR, "Cannot load %s: %s.", path, problem) : BRIDGE_OK;
}

bool bridge_is_unchanged(const Archive* archive) {
  char now[DIGEST_TEXT];
  digest(archive->file, archive->library, now);
  return !strcmp(now, archive->checksum);
}
