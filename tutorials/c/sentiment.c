// Tell whether texts are positive, with the model that export.py writes. It needs no Python and no TVM.
//
//   sentiment sentiment.tar vocabulary.txt "What a joy!" "Dull."
#include <bridge.h>
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MOST_TOKENS 40000
#define LONGEST_TOKEN 64

static char vocabulary[MOST_TOKENS][LONGEST_TOKEN];

static void require(int holds, const char* message) {
  if (holds) return;
  fprintf(stderr, "Error: %s\n", message);
  exit(1);
}

static void check(BridgeStatus status) { require(status == BRIDGE_OK, bridge_error()); }

static int id_of(const char* token) {
  for (int id = 0; id < MOST_TOKENS; ++id) {
    if (!strcmp(vocabulary[id], token)) return id;
  }
  return -1;
}

// WordPiece, for ASCII: each word becomes the longest pieces that the vocabulary has. Gives the count of tokens.
static int tokenize(const char* text, int64_t* ids, int room) {
  int count = 0;
  ids[count++] = id_of("[CLS]");
  for (const char *at = text, *word_end = text; *at;) {
    if (isspace((unsigned char)*at)) {
      ++at;
      continue;
    }
    const int starts_word = at >= word_end;
    if (starts_word) {
      for (word_end = at + 1; isalnum((unsigned char)*at) && isalnum((unsigned char)*word_end);) ++word_end;
    }
    int length = word_end - at + 1, id = -1;
    while (id < 0 && --length) {
      char piece[LONGEST_TOKEN + 1];
      snprintf(piece, sizeof piece, "%s%.*s", starts_word ? "" : "##", length, at);
      for (char* letter = piece; *letter; ++letter) *letter = tolower((unsigned char)*letter);
      id = id_of(piece);
    }
    require(id >= 0, "this example takes only text in ASCII");
    require(count < room - 1, "a text has more tokens than the model takes");
    ids[count++] = id;
    at += length;
  }
  ids[count++] = id_of("[SEP]");
  return count;
}

int main(int argc, char** argv) {
  require(argc > 3, "usage: sentiment sentiment.tar vocabulary.txt TEXT...");
  FILE* lines = fopen(argv[2], "r");
  require(lines != NULL, "cannot read the vocabulary");
  for (int id = 0; id < MOST_TOKENS && fscanf(lines, "%63s", vocabulary[id]) == 1;) ++id;
  fclose(lines);

  BridgeModel* model;
  check(bridge_open(argv[1], 0, &model));
  require(bridge_input_count(model) == 2 && bridge_input(model, 0)->ndim == 2, "this is not the model of export.py");

  // Both inputs are int64[1, length], and the output is float32[1, 2].
  int64_t shape[] = {1, bridge_input(model, 0)->shape[1]}, two[] = {1, 2};
  int64_t ids[shape[1]], mask[shape[1]];
  float logits[2];
  const DLDevice cpu = {kDLCPU, 0};
  const DLDataType int64 = {kDLInt, 64, 1}, float32 = {kDLFloat, 32, 1};
  const BridgeArgument inputs[] = {
      {"input_ids", &(DLTensor){.data = ids, .device = cpu, .ndim = 2, .dtype = int64, .shape = shape}},
      {"attention_mask", &(DLTensor){.data = mask, .device = cpu, .ndim = 2, .dtype = int64, .shape = shape}},
  };
  const BridgeArgument outputs[] = {
      {"output_0", &(DLTensor){.data = logits, .device = cpu, .ndim = 2, .dtype = float32, .shape = two}},
  };

  for (int text = 3; text < argc; ++text) {
    memset(ids, 0, sizeof ids);
    const int count = tokenize(argv[text], ids, shape[1]);
    for (int i = 0; i < shape[1]; ++i) mask[i] = i < count;
    check(bridge_run(model, inputs, 2, outputs, 1));
    printf("%s %+.4f  %s\n", logits[1] > logits[0] ? "POSITIVE" : "NEGATIVE", logits[1] - logits[0], argv[text]);
  }
  bridge_close(model);
  return 0;
}
