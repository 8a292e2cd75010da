if(CMAKE_CXX_COMPILER_ID MATCHES Clang)
  set(first_error_only -ferror-limit=1)
else()
  set(first_error_only -fmax-errors=1)
endif()

# The sentence is a regular expression.
function(tilepipe_add_refusal mistake sentence)
  string(TOLOWER ${mistake} name)
  add_test(NAME refusal.${name} COMMAND "${CMAKE_COMMAND}"
    "-DCOMPILER=${CMAKE_CXX_COMPILER}" "-DINCLUDE=${TILEPIPE_INCLUDE_DIR}"
    "-DSOURCE=${CMAKE_CURRENT_SOURCE_DIR}/refusals.cc.in" -DMISTAKE=${mistake} "-DSENTENCE=${sentence}"
    -DFIRST_ERROR_ONLY=${first_error_only} -P "${CMAKE_CURRENT_SOURCE_DIR}/check.cmake")
endfunction()

tilepipe_add_refusal(NO_MISTAKE "")

tilepipe_add_refusal(CONSUMER_WRITES "read-only, as a consumer's tiles are")
tilepipe_add_refusal(CONSUMER_LOADS "a producer's call on a consumer's stage: acquire from the producer view")
tilepipe_add_refusal(CONSUMER_COMMITS "a producer's call on a consumer's stage")
tilepipe_add_refusal(CONSUMER_EXPECTS_BYTES "a producer's call on a consumer's stage")
tilepipe_add_refusal(CONSUMER_DRAINS "a producer's call on a consumer's view: use the producer view")
tilepipe_add_refusal(PRODUCER_RELEASES "A producer does not release a stage: hand it on")
tilepipe_add_refusal(STAGE_COPIED "A stage cannot be copied: move it")
tilepipe_add_refusal(NO_SUCH_TILE "The payload has no such tile")
tilepipe_add_refusal(BOX_MISSING "Give one box for each tile of the payload")
tilepipe_add_refusal(GROUP_LOADED_AS_ONE "This stage is a group: call add")

tilepipe_add_refusal(TILE_UNFIT_FOR_MMA "does not fit its MMA: lay it out with k_major")
tilepipe_add_refusal(DEPTHS_DISAGREE "does not fit its MMA: A is 64 x K and B is N x K")
tilepipe_add_refusal(TYPES_UNFIT_FOR_MMA "do not fit an MMA: use bf16, f16 or tf32 for both")
tilepipe_add_refusal(TILE_UNFIT_FOR_TMA "does not fit a TMA box: use k_major")
tilepipe_add_refusal(SOURCE_OF_ANOTHER_TILE "declared for another tile: give both the same tile type")
tilepipe_add_refusal(IMPOSSIBLE_COMPOSITION "This composition is no layout: the shapes do not divide")

tilepipe_add_refusal(STAGE_COUNTS_DISAGREE "The stage counts disagree: num_pipeline_stages must be")
tilepipe_add_refusal(NO_STAGES "A tile array has at least one tile")
tilepipe_add_refusal(TOO_MUCH_SHARED_MEMORY "Tiles exceed shared memory: use fewer stages")
tilepipe_add_refusal(TOO_MANY_REGISTERS "exceed the block's registers: lower a role's registers")
tilepipe_add_refusal(LINK_NOT_SHARED "multicast and the Link's cluster disagree")
tilepipe_add_refusal(SOURCE_NOT_SHARED "multicast and the Link's cluster disagree")
tilepipe_add_refusal(ROLE_WITHOUT_FUNCTION "Give one function for each role")
